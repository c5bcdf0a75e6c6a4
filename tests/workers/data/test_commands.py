"""kilonet data, and kilonet bench loader."""

import hashlib
import io
import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest
import webdataset
from PIL import Image

from kilonet import InputError
from kilonet_workers.data.discovery import open_data_set
from kilonet_workers.data.preparing import demo, fetch, pack
from tests.support import forms
from tests.support.commands import assert_same_run, command, kilonet, kilonet_json, refusal, refusal_by_process, success
from tests.support.datasets import contents, write_folders
from tests.support.jobs import RunningJob, kill
from tests.support.writers import suspended_writers


@pytest.mark.slow
def test_check_reports_counts_sizes_bad_files_and_leaks(tmp_path):
    write_folders(tmp_path, train=(4, 1, 2), val=(1, 0, 1))
    Image.new("L", (300, 7)).save(tmp_path / "train/blue/03.JPEG", "PNG")
    for bad in (paths := [tmp_path / "train/blue/[bold]\x1b.jpg", tmp_path / "val/red/empty.jpg"]):
        bad.write_bytes(b"")
    shutil.copy(tmp_path / "train/red/01.JPEG", tmp_path / "val/red/00.JPEG")
    report = kilonet_json("data", "check", tmp_path)
    train, val = report["splits"]["train"], report["splits"]["val"]
    assert (report["classes"], report["bad"]) == (["blue", "green", "red"], list(map(str, paths)))
    assert (train["images"], train["per_class"], train["imbalance"]) == (8, {"blue": 5, "green": 1, "red": 2}, 5)
    assert (val["images"], val["per_class"]) == (3, {"blue": 1, "green": 0, "red": 2})
    assert (train["width"]["most"], train["height"]["least"], train["kinds"]) == (300, 7, {"JPEG RGB": 6, "PNG L": 1})
    assert report["in_both_splits"] == [[str(tmp_path / "train/red/01.JPEG"), str(tmp_path / "val/red/00.JPEG")]]
    text = kilonet("data", "check", tmp_path).stdout
    assert "classes without images: green" in text and "[bold]\\x1b.jpg: is empty" in text


def files_in(folder):
    return {path.name: path.read_bytes() for path in folder.glob("[!.]*")}


@pytest.fixture(scope="module")
def packed(tmp_path_factory, data):
    out = tmp_path_factory.mktemp("packed") / "shards"
    kilonet("data", "pack", data, out, "--shard-images", 10)
    return out


@pytest.mark.slow
def test_the_webdataset_library_reads_a_pack(packed, data):
    described = json.loads((packed / "_info.json").read_text())["splits"]["train"]
    shards = [str(packed / name) for name in described["filenames"]]
    samples = list(webdataset.WebDataset(shards, shardshuffle=False).decode())
    found = [(sample["jpg"], sample["cls"]) for sample in samples]
    assert sorted(found) == sorted(contents(open_data_set(data).train)) and described["num_samples"] == 48
    assert len({label for _, label in found[:10]}) == 3
    assert (packed / "classes.txt").read_text() == "blue\ngreen\nred\n"


@pytest.mark.slow
def test_a_run_moves_to_a_pack_and_stays_bitwise_identical(train, run, packed, tmp_path, finished_run):
    kilonet(*train, "--stop-after", 5)
    kilonet(*train, "--data", shutil.copytree(packed, tmp_path / "moved"))
    assert_same_run(run, finished_run)


@pytest.mark.slow
def test_an_interrupted_pack_resumes_on_any_ranks_to_the_same_bytes(data, packed, tmp_path):
    out = shutil.copytree(packed, tmp_path / "out")
    for unwritten in (*out.glob("*.npz"), *out.glob("*-000[134].tar")):
        unwritten.unlink()
    (out / ".images-train-0001.tar.partial").write_bytes(b"half")
    with pytest.raises(InputError, match="packing has not finished"):
        open_data_set(out)
    kept = (out / "images-train-0000.tar").stat().st_mtime_ns
    assert "resuming: 3 of 6" in kilonet("data", "pack", data, out, "--shard-images", 10, "-n", 2).stderr
    assert files_in(out) == files_in(packed) and (out / "images-train-0000.tar").stat().st_mtime_ns == kept
    assert "packed with resize None, not 8" in refusal("data", "pack", data, out, "--shard-images", 10, "--resize", 8)


@pytest.mark.slow
def test_a_killed_pack_resumes(tmp_path):
    data = write_folders(tmp_path / "data", train=(100, 100, 100))
    packing = "data", "pack", data, tmp_path / "out", "--shard-images", 2
    with RunningJob(command(*packing)) as job:
        job.wait_until(lambda: any(tmp_path.glob("out/*.tar")))
        kill(job.process.pid)
        job.end()
    kilonet(*packing)
    assert contents(open_data_set(tmp_path / "out").train) == contents(open_data_set(data).train)


def test_a_resumed_pack_removes_what_was_begun_of_its_own_files_alone(data, packed, tmp_path):
    out = shutil.copytree(packed, tmp_path / "out")
    (download := out / ".imagenette2.tgz.partial").touch()
    with suspended_writers(*(out / path.name for path in packed.iterdir())):
        success("data", "pack", data, out, "--shard-images", 10)
    assert list(out.glob(".*")) == [download]


def test_of_two_packs_that_start_together_with_other_settings_the_slower_is_refused(data, tmp_path, monkeypatch):
    packing, exclusive = ("data", "pack", data, tmp_path / "out"), pack.exclusive

    def be_overtaken(path):
        kilonet(*packing, "--resize", 8)
        return exclusive(path)

    monkeypatch.setattr(pack, "exclusive", be_overtaken)
    assert "packed with resize 8, not None" in refusal(*packing)
    assert json.loads((tmp_path / "out/pack.json").read_text())["resize"] == 8


def test_demos_that_start_together_draw_their_images_once(tmp_path, monkeypatch):
    drawn = []
    monkeypatch.setattr(demo, "draw_jpeg", lambda shape, _: drawn.append(shape) or b"image")
    with suspended_writers(tmp_path / "shapes-train-0001.tar"), ThreadPoolExecutor(2) as threads:
        list(threads.map(demo.write_demo_data, [tmp_path, tmp_path]))
    assert len(drawn) == 6000 and not list(tmp_path.glob(".*"))


def test_a_pack_shrinks_large_images_and_keeps_the_rest(tmp_path):
    ramp = np.broadcast_to(np.linspace(0, 255, 90).astype(np.uint8)[:, None], (60, 90, 3))
    write_folders(data := tmp_path / "data", train=(2, 1, 1))
    Image.fromarray(ramp).save(data / "train/blue/00.JPEG", "PNG")
    (data / "train/blue/01.JPEG").write_bytes(b"bad")
    assert "01.JPEG: not an image" in kilonet("data", "pack", data, tmp_path / "out", "--resize", 40).stderr
    (shrunk, _), *rest = contents(open_data_set(tmp_path / "out").train)
    expected = Image.fromarray(ramp).resize((60, 40), Image.Resampling.BILINEAR)
    np.testing.assert_allclose(np.asarray(Image.open(io.BytesIO(shrunk), formats=["JPEG"])), expected, atol=3)
    assert rest == contents(open_data_set(data).train)[1:]
    assert "not an empty folder" in refusal("data", "pack", data, data)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda out: (out / "images-train-0002.tar").unlink(), r"0002\.tar: is missing"),
        (lambda out: (out / "images-train-0002.tar").write_bytes(b"x"), r"0002\.tar: has 1 bytes"),
        (lambda out: shutil.copy(out / "images-train-0002.tar", out / "more-train-0.tar"), "not part of this pack"),
        (lambda out: (out / "train.index.npz").write_bytes(b"x"), r"train\.index\.npz: not a complete index"),
    ],
)
def test_a_damaged_pack_is_named(packed, tmp_path, damage, message):
    damage(shutil.copytree(packed, tmp_path / "out"))
    with pytest.raises(InputError, match=message):
        open_data_set(tmp_path / "out")


def test_a_pack_without_pack_json_is_plain_shards(packed, data, tmp_path):
    (shutil.copytree(packed, tmp_path / "out") / "pack.json").unlink()
    found, wanted = open_data_set(tmp_path / "out"), open_data_set(data)
    assert (found.class_names, sorted(contents(found.train))) == (wanted.class_names, sorted(contents(wanted.train)))


def test_bench_loader_takes_a_few_images_without_labels(data):
    assert kilonet_json("bench", "loader", data / "val/red", "--image-size", 8, "--seconds", 0)["images"] == 32


def test_bench_loader_times_the_hosts_share_without_a_gpu(data):
    bench = "bench", "loader", data / "val/red", "--image-size", 32, "--seconds", 0, "--workers", 0, "--recipe"
    assert "the host's share only" in success(*bench, "resnet50-a1", "--device", "cuda")
    assert "has no GPU kernels" in success(*bench, "darknet19-imagenet", "--device", "cuda")
    whole, share = (json.loads(success(*bench, "resnet50-a1", "--device", name, "--json")) for name in ("cpu", "cuda"))
    assert (whole["gpu_transforms"], whole["bytes_per_image"]) == (False, 3 * 32 * 32)
    assert share["gpu_transforms"] and 4 * 0.08 * 20 * 20 < share["bytes_per_image"] < 4 * 40 * 40
    assert "is not known" in refusal(*bench, "resnet50-a1", "--device", "gpu")


class Mirror(HTTPServer):
    def __init__(self, content):
        super().__init__(("127.0.0.1", 0), Handler)
        self.content, self.starts, self.cut_at, self.knows_ranges = content, [], None, True
        self.url = f"http://127.0.0.1:{self.server_port}/sets"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.path != "/sets/imagenette2-160.tgz":
            return self.send_error(404)
        start = int(self.headers.get("Range", "bytes=0-")[6:-1]) if self.server.knows_ranges else 0
        self.server.starts.append(start)
        self.send_response(206 if start else 200)
        self.send_header("Content-Length", str(len(self.server.content) - start))
        self.end_headers()
        return self.wfile.write(self.server.content[start : self.server.cut_at])

    def log_message(self, *arguments):
        pass


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    content = forms.imagenette(tmp_path).read_bytes()
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    entry = fetch.Download("imagenette2-160.tgz", hashlib.md5(content).hexdigest())
    monkeypatch.setitem(fetch.DOWNLOADS, "imagenette-160", entry)
    with Mirror(content) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("knows_ranges", [True, False])
def test_an_interrupted_download_resumes_and_is_not_repeated(mirror, tmp_path, knows_ranges):
    mirror.cut_at, mirror.knows_ranges = 1000, knows_ranges
    with pytest.raises(ConnectionError, match="Run the command again"):
        fetch.fetch("imagenette-160", tmp_path / "data", mirror.url)
    assert not files_in(tmp_path / "data")
    mirror.cut_at = None
    for _ in range(2):
        path = fetch.fetch("imagenette-160", tmp_path / "data", mirror.url)
    assert mirror.starts == [0, 1000 if knows_ranges else 0] and open_data_set(path).class_names == forms.WNIDS


def test_a_download_that_is_not_imagenette_is_not_kept(mirror, tmp_path):
    options = "--out", tmp_path / "data", "--mirror", mirror.url
    assert "not e793b78cc4c9e9a4ccc0c1155377a412" in refusal_by_process("data", "fetch", "imagenette-160", *options)
    assert "404" in kilonet("data", "fetch", "imagenette", *options, status=1).stderr
    assert not files_in(tmp_path / "data")
    assert "did you mean 'imagenette'" in refusal("data", "fetch", "imaginette", *options)
    assert "image-net.org" in kilonet("data", "fetch", "ImageNet", *options).stdout
