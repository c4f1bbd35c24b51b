import pytest

from helpers import write_files
from treadle.core.errors import SandboxError, TaskError
from treadle.sandbox import builder
from treadle.sandbox.base import SandboxSettings
from treadle.sandbox.bubblewrap import open_sandbox
from treadle.sandbox.images import build_image

pytestmark = pytest.mark.slow


def build(folder, files, program="podman"):
    dockerfile = write_files(folder, files) / "Dockerfile"
    return build_image(dockerfile, SandboxSettings(builder=program), 600)


@pytest.mark.parametrize("program", ["podman", "buildah"])
async def test_an_image_runs_as_built_and_copy_on_write(base_image, tmp_path, program):
    dockerfile = f"""FROM {base_image}
        COPY given /app/
        RUN mkdir /app/dir && touch /app/gone /app/dir/old && chmod 400 /app/given
        RUN rm -r /app/gone /app/dir && mkdir /app/dir && touch /app/dir/new
        ENV BUILDER={program}
        WORKDIR /app
    """
    image = build(tmp_path, {"Dockerfile": dockerfile, "given": "text\n", "truth": "x"}, program)
    for _ in range(2):
        async with open_sandbox(image, SandboxSettings()) as box:
            result = await box.run("echo $BUILDER; cat given; find . | sort")
            assert result.output.split() == [program, "text", ".", "./dir", "./dir/new", "./given"]
            assert (await box.run("echo changed > given && rm -r dir")).exit_code == 0


def test_images_are_cached_by_content_and_share_layers(base_image, tmp_path, monkeypatch):
    files = {"Dockerfile": f"FROM {base_image}\nCOPY data /data\n", "data": "one"}
    first = build(tmp_path / "a", files)
    edited = build(tmp_path / "a", {**files, "data": "two"})
    assert edited.layers[:-1] == first.layers[:-1] != []
    assert edited.layers[-1] != first.layers[-1]
    monkeypatch.setenv("PATH", "")  # No builder can run.
    assert build(tmp_path / "elsewhere", files) == first


def test_a_failing_build_is_the_task_s_fault(base_image, tmp_path):
    with pytest.raises(TaskError, match=r"does not build.*exit status 7"):
        build(tmp_path, {"Dockerfile": f"FROM {base_image}\nRUN exit 7\n"})


def test_a_missing_builder_is_the_machine_s(monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(SandboxError, match="docker: not installed; podman: not installed"):
        builder.find_builder.__wrapped__("auto")
