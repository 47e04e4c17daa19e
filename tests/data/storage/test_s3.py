"""The file layer on S3, against moto: its limits, its failures and its settings."""

import subprocess
import sys

import pytest
import tensorstore as ts
from etils import epath

from data.images.files import read_header
from data.storage import s3
from data.storage.errors import BucketError, BucketFault, BucketRefusal
from data.storage.files import array_store, file_names, file_system, files_within, is_folder, move_folder, write_whole
from data.storage.integrity import is_damage, is_passing, is_refusal
from data.text.tokenizer_files import read_file
from tests.buckets import on_stores, order_fault, retry_briefly
from tests.emulators import free_port
from tests.train.support import environment

pytestmark = on_stores("s3")
MIB = 1 << 20


@pytest.fixture
def folder(bucket, monkeypatch):
    retry_briefly(monkeypatch)
    yield epath.Path(bucket)
    order_fault(bucket)


@pytest.fixture
def settings(monkeypatch):
    """Changes variables for the clients that are made from then on. epath keeps the one that it has."""

    def change(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, value) if value else monkeypatch.delenv(name)
        monkeypatch.setattr(s3.FileSystem, "has_connected", False)
        s3.FileSystem.clear_instance_cache()

    yield change
    s3.FileSystem.clear_instance_cache()


def unfinished_uploads(folder):
    return [each for each in s3.FileSystem().list_multipart_uploads("podtune") if folder.name in each["Key"]]


def test_a_listing_shows_what_another_client_wrote_but_no_placeholder(folder):
    write_whole(folder / "a", "1")
    assert file_names(folder) == ["a"]
    for name in ("b/c", "b/", ""):  # Amazon's console makes a folder as an empty object
        s3.FileSystem(skip_instance_cache=True).call_s3("put_object", Bucket="podtune", Key=f"{folder.name}/{name}")
    assert list(files_within(folder)) == ["a", "b/c"]
    move_folder(folder / "b", folder / "d")
    assert list(files_within(folder)) == ["a", "d/c"]
    folder.rmtree()
    assert not folder.exists()


def test_a_large_file_goes_in_equal_parts(folder, monkeypatch):
    assert s3.PART_BYTES >= 5 * MIB and 10_000 * s3.PART_BYTES > 2 * 405e9  # a GGUF file of 405B in bf16
    monkeypatch.setattr(s3, "PART_BYTES", 5 * MIB)
    write_whole(folder / "large", content := bytes(range(256)) * (11 * MIB // 256))
    assert file_system(folder)[0].info(str(folder / "large"))["ETag"].endswith('-3"')
    assert (folder / "large").read_bytes() == content


@pytest.mark.parametrize(("kind", "first"), [("POST uploads", 0), ("PUT uploadId", 1), ("POST uploadId", 0), ("", 0)])
def test_an_upload_that_fails_leaves_the_old_file_and_no_parts(kind, first, folder, monkeypatch):
    monkeypatch.setattr(s3, "PART_BYTES", 5 * MIB)
    write_whole(folder / "file", "old")
    order_fault(folder, 403, first, 1, kind=kind or "none")
    with pytest.raises(BucketRefusal if kind else KeyError), (folder / "file").open("wb") as file:
        file.write(bytes(11 * MIB))
        if not kind:
            raise KeyError
    assert (folder / "file").read_text() == "old" and not unfinished_uploads(folder)


@pytest.mark.parametrize("kind", ["PUT copy", "PUT uploadId copy", "POST delete"])
def test_a_move_that_fails_loses_nothing(kind, folder, monkeypatch):
    monkeypatch.setattr("s3fs.core.MANAGED_COPY_THRESHOLD", 4)
    contents = {"small": "1", "inner/large": "12345"}
    for name, content in contents.items():
        write_whole(folder / "from" / name, content)
    order_fault(folder, 403, 0, 1, kind=kind)
    with pytest.raises(BucketRefusal):
        move_folder(folder / "from", folder / "to")
    assert not unfinished_uploads(folder)
    move_folder(folder / "from", folder / "again")
    assert {name: (folder / "again" / name).read_text() for name in files_within(folder / "again")} == contents
    assert not (folder / "from").exists()


def test_a_deletion_that_fails_within_a_reply_of_200_is_a_fault(folder):
    write_whole(folder / "file", "")
    order_fault(folder, 200, 0, 1, kind="POST delete")
    with pytest.raises(BucketFault):
        folder.rmtree()


@pytest.mark.parametrize(("status", "told"), [(400, is_refusal), (403, is_refusal), (503, is_passing)])
def test_no_failure_is_taken_for_damage_or_for_a_missing_file(status, told, folder, monkeypatch):
    async def no_wait(*_):
        pass

    monkeypatch.setattr("aiobotocore.endpoint.asyncio.sleep", no_wait)
    write_whole(folder / "file", "1")
    with pytest.raises(FileNotFoundError) as missing:
        file_system(folder)[0].cat_file(str(folder / "absent"), start=0, end=1)
    assert is_damage(missing.value)
    order_fault(folder, status, 0, 10**6)
    for action in (
        (folder / "file").read_bytes,
        epath.Path("s3://podtune").exists,
        lambda: is_folder(folder),
        lambda: file_names(folder),
        lambda: file_system(folder)[0].isfile(str(folder / "file")),
        lambda: write_whole(folder / "file", "2"),
        lambda: ts.KvStore.open(array_store(folder)).result().read("file").result(),
        lambda: ts.KvStore.open(array_store(folder)).result().write("file", "2").result(),
    ):
        with pytest.raises((BucketFault, BucketRefusal, ValueError)) as failure:
            action()
        assert told(failure.value) and not is_damage(failure.value), failure.value


@pytest.mark.parametrize("kind", ["HEAD", "GET"])
@pytest.mark.parametrize("read", [lambda path: read_header(str(path)), read_file], ids=["image", "tokenizer"])
def test_a_refusal_is_not_taken_for_bad_data(kind, read, folder):
    """An image would be left out as a bad example, and a run that lost access at its export would not be resumed."""
    write_whole(folder / "file", "never read")
    order_fault(folder, 403, 0, 1, kind=kind)
    with pytest.raises(BucketRefusal):
        read(folder / "file")


def test_a_missing_bucket_is_named_and_not_created(folder):
    (absent := epath.Path("s3://absent/run")).mkdir(parents=True, exist_ok=True)
    for path in (absent, absent.parent):
        with pytest.raises(BucketError, match=r"s3://absent/.*no such bucket"):
            path.exists()


def test_wrong_settings_are_named_and_a_server_that_is_down_may_pass(folder, settings):
    def ask():
        file_system(folder)[0].exists(str(folder))

    with pytest.MonkeyPatch.context() as patch:
        settings()
        patch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{free_port()}")
        with pytest.raises(BucketFault, match=r"Could not connect .*127\.0\.0\.1"):
            ask()
        settings()
        patch.setenv("AWS_ENDPOINT_URL", "127.0.0.1")
        with pytest.raises(BucketError, match="AWS_ENDPOINT_URL must be"):
            ask()
    settings(AWS_ACCESS_KEY_ID=None, AWS_SECRET_ACCESS_KEY=None)
    with pytest.raises(BucketError, match=r"Unable to locate credentials\. Set AWS_ACCESS_KEY_ID"):
        ask()
    settings(AWS_PROFILE="absent")
    with pytest.raises(BucketError, match=r"profile \(absent\)"):
        ask()


def test_tensorstore_is_given_the_endpoint_and_region_of_a_profile(folder, settings, tmp_path):
    profile = tmp_path / "config"
    profile.write_text("[default]\nregion = auto\nendpoint_url = http://localhost:1/\ns3 =\n  addressing_style = path")
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("AWS_ENDPOINT_URL")
        patch.setattr(s3, "AMAZON", "")  # so that no request leaves the machine, even if the profile were ignored
        settings(AWS_CONFIG_FILE=str(profile))
        found = ts.KvStore.Spec(array_store(folder)).to_json()
        assert (found["endpoint"], found["bucket"], found["aws_region"]) == ("http://localhost:1", "podtune", "auto")
        profile.write_text(profile.read_text().replace("= path", "= virtual"))
        settings(AWS_REGION="eu-west-3")
        found = ts.KvStore.Spec(array_store(folder)).to_json()
        assert (found["endpoint"], found["aws_region"]) == ("http://podtune.localhost:1", "eu-west-3")
        assert not found.get("bucket")


@pytest.mark.parametrize("is_refused", [False, True])
def test_on_amazon_tensorstore_is_given_the_buckets_own_region(is_refused, folder, settings, monkeypatch):
    settings(AWS_REGION="eu-west-3")
    monkeypatch.setattr(s3, "AMAZON", r"http://127\.0\.0\.1:\d+")
    s3._amazons_region.cache_clear()
    order_fault(folder, 403, 0, int(is_refused))
    found = array_store(folder)
    assert found["aws_region"] == "us-east-1" and "endpoint" not in found


@pytest.mark.ci
def test_without_the_extra_a_command_says_how_to_install_it(folder):
    program = "import sys; sys.modules['s3fs'] = None; from train.cli import main; main()"
    line = [sys.executable, "-c", program, "convert", str(folder), f"{folder}-new", "--to", "hf"]
    done = subprocess.run(line, env=environment(), capture_output=True, text=True, timeout=120)
    assert done.returncode == 2 and "pip install '.[s3]'" in done.stderr, done.stderr
