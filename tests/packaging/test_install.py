"""pip installs the package into new environments outside the checkout, where it must work."""

import os
import re
import subprocess
import sys
import tempfile
import textwrap
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
# The older has no DLPack exchange table, so it takes another path into the extension.
OLD_TORCH, NEW_TORCH = "torch==2.6.0", "torch~=2.11.0"


def run(*command, cwd, **variables):
    inherited = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    result = subprocess.run(
        command, cwd=cwd, env=inherited | variables, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout[-4000:] + result.stderr[-4000:]
    return result.stdout


class Environment:
    def __init__(self, folder):
        self.folder = folder
        run(sys.executable, "-m", "venv", "env", cwd=folder)
        self.python = f"{folder}/env/bin/python"

    def install(self, *requirements, **variables):
        pip = self.python, "-m", "pip", "install", "--no-compile"
        run(*pip, *requirements, cwd=self.folder, **variables)

    def execute(self, script):
        return run(self.python, "-c", textwrap.dedent(script), cwd=self.folder)

    def check_readme(self):
        example = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
        promised = re.search(r"^print\(.*# (.*)$", example, re.MULTILINE)[1]
        assert self.execute(example + "assert out.isfinite().all()").strip() == promised


@pytest.fixture
def environment():
    with tempfile.TemporaryDirectory() as folder:
        yield Environment(folder)


@pytest.fixture(scope="module")
def wheel():
    """Built from the source distribution, which must therefore be complete."""
    with tempfile.TemporaryDirectory() as folder:
        run(sys.executable, "-m", "build", "--outdir", folder, ROOT, cwd=folder)
        (built,) = Path(folder).glob("*.whl")
        yield built


def test_the_wheel_holds_the_package_alone(wheel):
    names = zipfile.ZipFile(wheel).namelist()
    assert {"quire/py.typed", "quire/_native.pyi", "quire/lib/libquire.so.0"} <= set(names)
    assert all(name.startswith(("quire/", "quire_attention-")) for name in names)
    assert sys.version_info < (3, 12) or "-cp312-abi3-" in wheel.name


def test_the_wheel_without_torch(wheel, environment):
    environment.install(wheel)
    loaded = environment.execute("import quire; print(open('/proc/self/maps').read())")
    carried = re.findall(r"/\S*lib(?:absl|hwy|quire)\S*", loaded)
    assert carried and all(path.startswith(environment.folder) for path in carried)

    environment.install("numpy", "jax")
    environment.execute("""
        import jax, numpy, quire
        x = numpy.ones((1, 3, 2, 8), numpy.float32)
        for attention in (quire.attention, jax.jit(quire.attention)):
            assert numpy.allclose(attention(x, x, 2 * x), 2)
    """)


def test_the_client_asks_for_its_extra(wheel, environment):
    environment.install(wheel)
    complaint = environment.execute("""
        try:
            import quire.client
        except ModuleNotFoundError as error:
            print(error)
    """)
    assert "quire-attention[client]" in complaint
    environment.install(f"{wheel}[client]")
    environment.execute("import quire.client")


def test_the_wheel_with_an_old_torch(wheel, environment):
    environment.install(wheel, OLD_TORCH)
    environment.check_readme()
    environment.execute("""
        import torch, quire
        x = torch.ones(1, 3, 2, 8)
        compiled = torch.compile(quire.attention, fullgraph=True, backend="aot_eager")
        assert torch.allclose(compiled(x, x, 2 * x), 2 * x)
    """)


def test_a_git_url_and_then_the_wheel_with_a_new_torch(wheel, environment):
    # The kernels have been compiled once for the wheel, and would only be compiled again.
    environment.install(f"git+file://{ROOT}", NEW_TORCH, QUIRE_CUDA="OFF")
    environment.check_readme()
    environment.install("--force-reinstall", wheel)
    environment.check_readme()
