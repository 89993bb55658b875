"""Each way to get the library works outside the checkout, from an archive and from git: package_test.py [CLASS]."""

import hashlib
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

HERE = Path(__file__).parent
ROOT = HERE.parent.parent
SYSTEM_MESON = "/usr/bin/meson"  # the distribution's, which may be years older than the one on the path
CMAKE = ["cmake", "-GNinja", "-DCMAKE_EXPORT_COMPILE_COMMANDS=ON", "-DCMAKE_CXX_COMPILER_LAUNCHER=ccache", "-Bbuild"]
ENVIRONMENT = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}


def run(*command, folder, succeeds=True, **environment):
    done = subprocess.run(
        list(map(str, command)), cwd=folder, env=ENVIRONMENT | environment, capture_output=True, text=True, check=False
    )
    assert (done.returncode == 0) == succeeds, f"{command} gave {done.returncode}:\n{done.stdout}{done.stderr}"
    return done.stdout + done.stderr


def needs(*programs):
    missing = [program for program in programs if not shutil.which(program)]
    return unittest.skipIf(missing, f"it needs {', '.join(missing)}")


class Consumer(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        """The working tree becomes a repository of one commit, and that an archive."""
        cls.top = Path(cls.enterClassContext(tempfile.TemporaryDirectory()))
        repository = cls.top / "repository"
        shutil.copytree(ROOT, repository, ignore=shutil.ignore_patterns(".git", "build*", ".*_cache", ".gpu-kit"))
        git = ["git", "-c", "user.name=test", "-c", "user.email=", "-c", "commit.gpgsign=false"]
        for step in (["init", "-b", "main"], ["add", "-A"], ["commit", "--no-verify", "-m", "The tree under test"]):
            run(*git, *step, folder=repository)
        run("meson", "setup", "build", folder=repository)
        run("meson", "dist", "-C", "build", "--formats=gztar", "--no-tests", folder=repository)
        (cls.archive,) = (repository / "build/meson-dist").glob("*.tar.gz")
        cls.name = cls.archive.name.removesuffix(".tar.gz")
        cls.version = cls.name.removeprefix("shardwright-")
        cls.url = repository.as_uri()

        shutil.unpack_archive(cls.archive, cls.top)
        run("git", "clone", cls.url, "clone", folder=cls.top)
        cls.sources = {"archive": cls.top / cls.name, "git": cls.top / "clone"}
        cls.mesons = {"archive": shutil.which(SYSTEM_MESON) or "meson", "git": "meson"}
        for origin in cls.sources:
            cls.install(origin)

    @classmethod
    def install(cls, origin):
        """With nothing on the path but a compiler and Ninja. The result is then moved, and its build removed."""
        bare = cls.top / f"bare-{origin}"
        bare.mkdir()
        for program in ("c++", "as", "ld", "ar", "ninja"):
            (bare / program).symlink_to(shutil.which(program))
        meson, source = shutil.which(cls.mesons[origin]), cls.sources[origin]
        log = run(meson, "setup", "build", f"--prefix={cls.top / 'first-home'}", folder=source, PATH=str(bare))
        assert "WARNING" not in log and "Build targets in project: 0" in log, log
        assert re.findall(r"(?:dependency|Program) (\S+) found", log) == ["threads"], log
        run(meson, "install", "-C", "build", folder=source, PATH=str(bare))
        shutil.rmtree(source / "build")
        (cls.top / "first-home").rename(cls.top / f"installed-{origin}")

    def project(self, template=None, origin="archive"):
        """A new consumer. Each has the same paths, so that ccache compiles the same text once."""
        folder = self.top / "consumer"
        shutil.rmtree(folder, ignore_errors=True)
        shutil.copytree(HERE / template, folder) if template else folder.mkdir()
        shutil.copy(self.sources[origin] / "examples/first_program.cpp", folder)
        shutil.copytree(self.top / f"installed-{origin}", folder / "prefix")
        return folder

    def build_and_run(self, folder, programs=("first_program",)):
        run("ninja", "-j1", "-C", "build", folder=folder)
        for program in programs:
            run(folder / "build" / program, folder=folder)
        commands = json.loads((folder / "build/compile_commands.json").read_text())
        self.assertEqual(sorted(Path(each["file"]).stem for each in commands), sorted(programs))
        for each in commands:
            self.assertEqual(set(re.findall(r" (-W\S+|-O[1-3])", each["command"])) - {"-Winvalid-pch"}, set(), each)


class WithoutCMake(Consumer):
    def test_installed_headers_are_the_whole_tree(self):
        def files(top):
            return {path.relative_to(top): path.read_bytes() for path in top.rglob("*") if path.is_file()}

        for origin in self.sources:
            self.assertTrue(files(self.top / f"installed-{origin}/include") == files(ROOT / "include"), origin)

    def test_a_bare_include_path(self):
        for origin, source in self.sources.items():
            folder = self.project(origin=origin)
            shutil.copytree(source / "include", folder / "include")
            run("ccache", "c++", "-std=c++20", "-pthread", "-Iinclude", "-c", "first_program.cpp", folder=folder)
            run("c++", "-pthread", "first_program.o", folder=folder)
            run("./a.out", folder=folder)

    def test_pkg_config(self):
        for origin in self.sources:
            folder = self.project("meson_project", origin)
            path = {"PKG_CONFIG_PATH": str(folder / "prefix/share/pkgconfig")}
            self.assertEqual(
                run("pkg-config", "--modversion", "shardwright", folder=folder, **path), f"{self.version}\n"
            )
            include, *rest = shlex.split(run("pkg-config", "--cflags", "--libs", "shardwright", folder=folder, **path))
            self.assertEqual((Path(include[2:]).resolve(), rest), ((folder / "prefix/include").resolve(), ["-pthread"]))
            run("meson", "setup", "build", "-Dwarning_level=0", "-Ddebug=false", folder=folder, **path)
            self.build_and_run(folder)

    def test_the_checkpoint_command(self):
        if subprocess.run(["pkg-config", "--exists", "nlohmann_json", "libxxhash"], check=False).returncode != 0:
            self.skipTest("it needs nlohmann/json and xxHash")
        source, home = self.sources["git"], self.top / "with-command"
        run(
            "meson",
            "setup",
            self.top / "command",
            "-Dcheckpoint=enabled",
            "-Doptimization=0",
            f"--prefix={home}",
            folder=source,
        )
        run("meson", "install", "-C", self.top / "command", folder=source)
        run(home / "bin/shardwright-checkpoint", "merge", "tests/data/rank_files_1", home / "merged", folder=source)
        self.assertTrue((home / "merged/model.safetensors").is_file())

    def test_a_meson_subproject(self):
        digest = hashlib.sha256(self.archive.read_bytes()).hexdigest()
        wraps = {
            "git": (HERE / "meson_project/shardwright.wrap.in").read_text().replace("@REPOSITORY@", self.url),
            "archive": f"[wrap-file]\ndirectory = {self.name}\nsource_url = {self.archive.as_uri()}\n"
            f"source_filename = {self.archive.name}\nsource_hash = {digest}\n[provide]\ndependency_names = shardwright",
        }
        for origin, wrap in wraps.items():
            folder = self.project("meson_project", origin)
            (folder / "subprojects").mkdir()
            (folder / "subprojects/shardwright.wrap").write_text(wrap)
            options = ["--force-fallback-for=shardwright", "-Dwarning_level=0", "-Ddebug=false"]
            run(self.mesons[origin], "setup", "build", *options, folder=folder)
            self.build_and_run(folder)
            for kind, nothing in (("tests", []), ("installed", {})):
                self.assertEqual(json.loads((folder / f"build/meson-info/intro-{kind}.json").read_text()), nothing)

    @needs(SYSTEM_MESON)
    def test_the_distributions_meson_builds_the_tests_or_says_why_not(self):
        new_enough = tuple(map(int, run(SYSTEM_MESON, "--version", folder=self.top).split(".")[:2])) >= (1, 12)
        command = [SYSTEM_MESON, "setup", "-Ddeveloper=enabled", "-Dcuda=disabled", self.top / "refused"]
        log = run(*command, folder=self.sources["git"], succeeds=new_enough)
        self.assertEqual("needs Meson 1.12" in log, not new_enough)


@needs("cmake")
class WithCMake(Consumer):
    def test_the_cmake_package(self):
        for origin in self.sources:
            folder = self.project("cmake_package", origin)
            run(*CMAKE, f"-DCMAKE_PREFIX_PATH={folder}/prefix", folder=folder)
            self.build_and_run(folder)

    def test_fetch_content(self):
        for option in (f"-DARCHIVE={self.archive.as_uri()}", f"-DREPOSITORY={self.url}"):
            folder = self.project("fetch_content")
            self.assertIn(f"Shardwright {self.version}\n", run(*CMAKE, option, folder=folder))
            self.build_and_run(folder)

    def test_cmake_versions_and_missing_parts(self):
        major, minor, _ = map(int, self.version.split("."))
        series = f"{major}.{minor}"
        expected = {
            series: True,
            f"{self.version} EXACT": True,
            f"0.0...{self.version}": True,
            f"0.0...<{self.version}": False,
            f"{major}.{minor + 1}": False,
            "0.0.1": False,
            "OPTIONAL_COMPONENTS mpi cuda": True,
            "COMPONENTS mpi": False,
            "COMPONENTS cuda": False,
            "COMPONENTS gloo": False,
        }
        folder = self.project()
        lines = ["cmake_minimum_required(VERSION 3.25)", "project(consumer CXX)"]
        for asked in expected:
            lines += [f"find_package(shardwright {asked})", 'message(STATUS "found: ${shardwright_FOUND}")']
        (folder / "CMakeLists.txt").write_text("\n".join(lines))
        log = run(*CMAKE, f"-DCMAKE_PREFIX_PATH={folder}/prefix", "-DCMAKE_DISABLE_FIND_PACKAGE_MPI=ON", folder=folder)
        self.assertEqual(
            dict(zip(expected, (each == "1" for each in re.findall("found: (.*)", log)), strict=True)), expected
        )
        for cause in ("needs MPI 3.0", "needs CUDA 13", "no component 'gloo'"):
            self.assertIn(cause, " ".join(log.split()))


@needs("cmake")
class Parts(Consumer):
    def check_part(self, part, *options):
        folder = self.project("cmake_parts")
        run(*CMAKE, f"-DPARTS={part}", f"-DCMAKE_PREFIX_PATH={folder}/prefix", *options, folder=folder)
        self.build_and_run(folder, [f"uses_{part}"])

        shutil.rmtree(folder / "prefix")
        shutil.copytree(self.sources["git"], folder / "prefix")
        run(*CMAKE, "-DSOURCE=prefix", folder=folder)
        run("ninja", "-C", "build", "clean", folder=folder)
        self.build_and_run(folder, [f"uses_{part}"])

    @needs("mpicxx")
    def test_mpi(self):
        self.check_part("mpi")

    def test_cuda(self):
        self.check_part("cuda", "-DCMAKE_CUDA_ARCHITECTURES=80-virtual", "-DCMAKE_CUDA_COMPILER_LAUNCHER=ccache")


result = unittest.main(exit=False, verbosity=2).result
sys.exit(1 if not result.wasSuccessful() else 77 if result.skipped else 0)
