"""Other libraries' attention functions, computed by Quire: change only the import.

They take torch tensors, on a GPU or the CPU, and keep the originals' argument order, shapes and
conventions. Dropout and gradients raise NotImplementedError.
"""

import quire._torch  # noqa: F401  Defines the operator that a saved graph calls.
