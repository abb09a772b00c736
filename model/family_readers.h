// How each family of models lays out its attention. A reader is named for the layout or for the
// first family that had it. It reads only what that family's modules in Transformers read.

#pragma once

#include "model/config_fields.h"
#include "model/layers.h"

namespace quire::readers {

Layers Llama(ConfigFields& fields);
Layers Granite(ConfigFields& fields);
Layers Gpt2(ConfigFields& fields);
Layers GptBigCode(ConfigFields& fields);
Layers Falcon(ConfigFields& fields);

// With windows.
Layers Mixtral(ConfigFields& fields);
Layers Mistral(ConfigFields& fields);
Layers Qwen2(ConfigFields& fields);
Layers Qwen2Moe(ConfigFields& fields);
Layers Qwen3Moe(ConfigFields& fields);
Layers SmolLm3(ConfigFields& fields);
Layers Cohere2(ConfigFields& fields);
Layers Gemma2(ConfigFields& fields);
Layers Gemma3(ConfigFields& fields);
Layers Gemma3n(ConfigFields& fields);
Layers Gemma4(ConfigFields& fields);
Layers GptOss(ConfigFields& fields);
Layers MiMo(ConfigFields& fields);
Layers MuseGlimmer(ConfigFields& fields);

// With chunks.
Layers Llama4(ConfigFields& fields);

// Latent.
Layers DeepSeek(ConfigFields& fields);

// Among layers without attention.
Layers Qwen3Next(ConfigFields& fields);
Layers KimiLinear(ConfigFields& fields);
Layers NemotronH(ConfigFields& fields);
Layers Bamba(ConfigFields& fields);
Layers Jamba(ConfigFields& fields);
Layers GraniteHybrid(ConfigFields& fields);
Layers Lfm2(ConfigFields& fields);

// A shape that the user states, in the fields that docs/models.md lists.
Layers Stated(ConfigFields& fields);

}  // namespace quire::readers
