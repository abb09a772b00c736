"""The study `sparse`: selected attention against FlashMLA, and the indexer."""
