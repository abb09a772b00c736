// Handlers for XLA's foreign function interface, by which JAX calls Quire under jit.

#pragma once

namespace quire::python {

// An XLA_FFI_Handler for the CPU or the CUDA platform. quire/_jax.py builds the calls.
void* XlaHandler(bool cuda);

}  // namespace quire::python
