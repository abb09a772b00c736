"""Stands in for SGLang's kernel package, whose CPU build is not published as a wheel.

SGLang imports it even where it goes on to use PyTorch. Any name can be imported from this module,
and fails if it is called, so nothing here takes part in a result.
"""


def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)

    def missing(*arguments, **keywords):
        raise NotImplementedError(f"sgl_kernel.{name} needs SGLang's own CPU build")

    return missing
