"""Assemble PTX ahead of the driver, whose own refusal carries no log."""

import subprocess
import tempfile

from opkit.build.toolchain import require_ptxas, tool_environment
from opkit.build.unit import Artifact
from opkit.errors import BuildError, ToolchainError


def assemble(artifact: Artifact) -> str:
    """Run ptxas on the artifact, and return its report of registers, spills and shared memory."""
    if artifact.path.suffix == ".cubin":
        return f"{artifact.unit.stem} is already machine code for sm_{artifact.arch}"
    ptxas = require_ptxas()
    with tempfile.TemporaryDirectory(prefix="opkit-") as scratch:
        command = [str(ptxas), "-v", f"-arch=sm_{artifact.arch}", str(artifact.path), "-o", f"{scratch}/out.cubin"]
        try:
            result = subprocess.run(command, check=False, capture_output=True, env=tool_environment())
        except OSError as error:
            raise ToolchainError(f"{ptxas} does not run: {error.strerror}. Reinstall it.") from None
    report = (result.stdout + result.stderr).decode(errors="replace").strip()
    if result.returncode == 0:
        return report
    if "Unsupported .version" in report or "'gpu-name'" in report:
        raise ToolchainError(f"{ptxas} is not of the compiler's CUDA version. Install one that is.\n{report}")
    raise BuildError(f"ptxas refuses the PTX of {artifact.unit.op}, built from {artifact.unit.source}:\n{report}")
