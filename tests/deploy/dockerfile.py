"""Reads deploy/Dockerfile, and carries out its steps in folders, by chroot, where there is no container engine."""

import json
import os
import re
import shlex
import shutil
from dataclasses import dataclass
from pathlib import Path
from string import Template

from tests.deploy.tools import DEPLOY, ROOT, run

TEXT = (DEPLOY / "Dockerfile").read_text().replace("\\\n", "")
_GLOBALS, *_STAGES = TEXT.split("\nFROM ")


def steps(stage):
    """Its (instruction, the rest of the line) pairs, from the FROM on."""
    [text] = (text for text in _STAGES if re.match(rf"\S+ AS {stage}\n", text))
    return re.findall(r"^([A-Z]+) (.*)", f"FROM {text}", re.MULTILINE)


def command(stage, instruction):
    """The words of its ENTRYPOINT or HEALTHCHECK."""
    line = dict(steps(stage))[instruction]
    return json.loads(line[line.index("[") :])


def python_version(stage):
    name = re.match(r"\$\{(\w+)\}", dict(steps(stage))["FROM"])[1]
    return re.search(rf"^ARG {name}=python:([\d.]+)-slim-bookworm$", _GLOBALS, re.MULTILINE)[1]


@dataclass
class Image:
    stage: str
    root: Path
    environment: dict[str, str]

    def enter(self, user, *words):
        """A command that runs `words` inside, with no variable from outside."""
        variables = (f"{name}={value}" for name, value in self.environment.items())
        return ["chroot", f"--userspec={user}", self.root, "env", "-i", *variables, *words]


def build(stage, folder, base_for, arguments):
    """`base_for(version)` is the folder that stands for Python's image. `arguments` are as --build-arg's."""
    image, directory, given = Image(stage, folder / stage, {"PATH": "/usr/local/bin:/usr/sbin:/usr/bin"}), "/", []
    for instruction, line in steps(stage):
        match instruction, line.split():
            case "FROM", _:
                run("cp", "-a", base_for(python_version(stage)), image.root)
            case "ARG", _:
                name, _, default = line.partition("=")
                given.append(f"{name}={arguments.get(name, default)}")
            case "ENV", _:
                pairs = shlex.split(Template(line).substitute(image.environment))
                image.environment |= dict(pair.split("=", 1) for pair in pairs)
            case "WORKDIR", [directory]:
                (image.root / directory[1:]).mkdir()
            case "RUN", _:
                run(*image.enter("0:0", *given, "env", "-C", directory, "sh", "-c", line))
            case "COPY", [origin, source, target] if origin.startswith("--from="):
                other = build(origin.removeprefix("--from="), folder, base_for, arguments)
                run("cp", "-al", other.root / source[1:], image.root / target[1:])
            case "COPY", [".", "."]:
                for path in _context():
                    os.makedirs((target := image.root / directory[1:] / path).parent, exist_ok=True)
                    shutil.copy(ROOT / path, target)
            case "COPY", [source, "/"] if Path(source) in _context():
                shutil.copy(ROOT / source, image.root)
            case _:
                assert instruction in ("USER", "VOLUME", "EXPOSE", "HEALTHCHECK", "ENTRYPOINT", "CMD"), line
    return image


def _context():
    """The files that .dockerignore lets through."""
    for pattern in re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.MULTILINE):
        for path in (*ROOT.glob(pattern), *ROOT.glob(f"{pattern}/**/*")):
            if path.is_file() and "__pycache__" not in path.parts:
                yield path.relative_to(ROOT)
