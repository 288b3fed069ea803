"""The peers' virtual environment. It inherits the project's packages, so both use the same torch."""

import subprocess
import sys
import sysconfig
import venv
from dataclasses import dataclass
from importlib.metadata import distributions
from pathlib import Path


@dataclass(frozen=True)
class PeerEnvironment:
    directory: Path

    @property
    def python(self) -> Path:
        """The environment's interpreter, else the project's: some peers are project dependencies."""
        interpreter = self.directory / "bin" / "python"
        return interpreter if interpreter.exists() else Path(sys.executable)

    @property
    def _site_packages(self) -> str:
        return sysconfig.get_path("purelib", "venv", {"base": str(self.directory)})

    def install(self) -> bool:
        venv.create(self.directory, symlinks=True)
        Path(self._site_packages, "project.pth").write_text(sysconfig.get_path("purelib") + "\n")
        requirements = Path(__file__).with_name("requirements.txt")
        command = [str(self.python), "-m", "pip", "install", "--quiet", "-r", str(requirements)]
        return subprocess.run(command, stdout=sys.stderr).returncode == 0

    def version(self, package: str) -> str | None:
        matches = distributions(name=package, path=[self._site_packages, *sys.path])
        return next((distribution.version for distribution in matches), None)
