"""Turns the JSON of Quire's studies into one HTML page. Run it as `python -m quire.report`."""
