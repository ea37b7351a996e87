"""`buildsys deploy`, and what `serve` refuses before it starts anything."""

import json
import shutil
import socket
import subprocess
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from buildsys_runtime.serving.compatibility import broken_interface
from google.protobuf import text_format
from tritonclient.grpc.model_config_pb2 import ModelConfig

from bench.servers import HOST, free_ports
from buildsys.bundle.reader import read_checksums, read_manifest
from buildsys.serving import repository
from buildsys.serving.triton_config import update_config
from tests.serving.served import CENTRED, LOOKUP, build, build_with_entries, build_with_state

SETTINGS = """# Ours, with a "quote and a { brace
instance_group [{ count: 2, kind: KIND_CPU }]  # two
dynamic_batching < max_queue_delay_microseconds: 100 >
parameters: [{ key: 'note' value: { string_value: "input { # é " "\\" }" } }]
"""


def parsed(config):
    """Triton's own schema is the judge of what a config says."""
    return text_format.Parse(config, ModelConfig())


def with_limit(manifest, rows):
    manifest = json.loads(json.dumps(manifest))
    manifest["targets"]["cpu"]["dims"]["batch"]["max"] = rows
    return manifest


def snapshot(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def test_a_bundle_that_the_config_would_refuse_is_not_deployed(lookup, tmp_path, cli):
    (tmp_path / "lookup").mkdir()
    pin = f'parameters {{ key: "sha256" value {{ string_value: "{"0" * 64}" }} }}'
    (tmp_path / "lookup" / "config.pbtxt").write_text(pin)
    assert "would refuse this bundle" in cli("deploy", lookup, "--triton", tmp_path, status=2)
    assert not (tmp_path / "lookup" / "1").exists()


def test_versions_are_added_and_the_users_settings_stay(lookup, tmp_path, cli):
    assert "version 1 of lookup" in cli("deploy", lookup, "--triton", tmp_path)
    path = tmp_path / "lookup" / "config.pbtxt"
    config = parsed(path.read_text())
    assert (config.backend, config.max_batch_size, list(config.input[1].dims)) == ("buildsys", 24, [-1, 1])
    assert config.dynamic_batching.default_queue_policy.max_queue_size == 256
    edited = path.read_text().replace('name: "y"', 'name: "y" label_filename: "labels.txt"')
    path.write_text(SETTINGS + edited[: edited.index("dynamic_batching")].replace("size: 24", "size: 8"))
    path.chmod(0o640)
    (tmp_path / "lookup" / "7").mkdir()
    assert "version 8" in cli("deploy", lookup, "--triton", tmp_path, "--target", "cpu")
    text, config = path.read_text(), parsed(path.read_text())
    assert text.startswith(SETTINGS) and path.stat().st_mode & 0o777 == 0o640
    assert (config.max_batch_size, config.output[0].label_filename) == (8, "labels.txt")
    for flags in ((), ("--target", "cpu")):
        cli("deploy", lookup, "--triton", tmp_path, *flags)
        assert path.read_text() == text and config.parameters["target"].string_value == "cpu"
    assert {each.name for each in path.parent.iterdir()} == {"config.pbtxt", "1", "7", "8", "9", "10"}
    assert (path.parent / "8" / "model.bundle").read_bytes() == lookup.read_bytes()


def test_versions_are_listed_and_rolled_back_to(lookup, tmp_path, cli):
    for _ in range(2):
        cli("deploy", lookup, "--triton", tmp_path)
    assert "Added version 3" in cli("deploy", "--triton", tmp_path, "--rollback", 1)
    assert cli("deploy", "--triton", tmp_path, "--list").endswith("newest, same as 1\n")
    assert "no version 7; it has 1, 2, 3" in cli("deploy", "--triton", tmp_path, "--rollback", 7, status=2)


def test_the_batch_size_follows_the_bundle_until_the_user_lowers_it(lookup):
    manifest, config = read_manifest(lookup), ""
    for limit in (24, 64, 4):
        config = update_config(config, with_limit(manifest, limit), None)
        assert parsed(config).max_batch_size == limit
    config = update_config(config, manifest | {"batching": {"independent_rows": False, "reason": "mixed"}}, None)
    assert (parsed(config).max_batch_size, list(parsed(config).input[0].dims)) == (0, [-1, -1])
    config = update_config(config, manifest, None).replace("size: 24", "size: 0")
    assert parsed(update_config(config, with_limit(manifest, 64), None)).max_batch_size == 0


def test_a_bundle_with_other_inputs_needs_force_and_a_rollback_restores_the_config(lookup, tmp_path, cli):
    centred, path = build(CENTRED, tmp_path / "centred.bundle"), tmp_path / "lookup" / "config.pbtxt"
    cli("deploy", lookup, "--triton", tmp_path)
    labelled = path.read_text().replace('name: "pooled"', 'name: "pooled" label_filename:  # ours\n "a # b.txt"')
    path.write_text(labelled.replace("size: 24", "size: 8") + "instance_group { count: 2 }\n")
    before, edited = snapshot(tmp_path), parsed(path.read_text())
    printed = cli("deploy", centred, "--triton", tmp_path, "--name", "lookup", status=2)
    assert "no input 'ids'" in printed and "new input 'x'" in printed and "--force" in printed
    assert snapshot(tmp_path) == before
    for _ in range(2):
        cli("deploy", centred, "--triton", tmp_path, "--name", "lookup", "--force")
        assert parsed(path.read_text()).max_batch_size == 0
    cli("deploy", tmp_path / "lookup" / "1" / "model.bundle", "--triton", tmp_path, "--name", "lookup", "--force")
    assert parsed(path.read_text()) == edited and "not in this bundle" not in path.read_text()


@pytest.mark.parametrize("meanwhile", ["nothing", "comments are dropped", "the version is removed"])
def test_a_rollback_from_a_bundle_that_cannot_be_batched_batches_again(tmp_path, cli, meanwhile):
    case = replace(CENTRED, text="(float[n, 4] x) => (float[n, 4] y) { y = Neg(x) }")
    plain, centred = build(case, tmp_path / "net.bundle"), build(CENTRED, tmp_path / "centred.bundle")
    path = tmp_path / "net" / "config.pbtxt"
    cli("deploy", plain, "--triton", tmp_path)
    first = parsed(path.read_text())
    cli("deploy", centred, "--triton", tmp_path, "--name", "net")
    if meanwhile == "comments are dropped":
        path.write_text(str(parsed(path.read_text())))
    elif meanwhile == "the version is removed":
        shutil.rmtree(tmp_path / "net" / "2")
    cli("deploy", plain, "--triton", tmp_path)
    assert parsed(path.read_text()) == first and first.max_batch_size > 0


def test_narrower_limits_are_refused_except_in_a_rollback(tmp_path, cli):
    for rows in (8, 16, 32):
        case = replace(LOOKUP, shapes=({"batch": 1, "seq": 3}, {"batch": rows, "seq": 9}))
        build(case, tmp_path / f"{rows}.bundle")
    flags = ("--triton", tmp_path, "--name", "net")
    for rows in (16, 32, 16):
        cli("deploy", tmp_path / f"{rows}.bundle", *flags)
        assert parsed((tmp_path / "net" / "config.pbtxt").read_text()).max_batch_size == rows
    assert "to 16, and would be from" in cli("deploy", tmp_path / "8.bundle", *flags, status=2)


def interface(text):
    """Of `inputs -> outputs`, each as `name:type:extent,extent`."""

    def tensors(words):
        parts = (word.split(":") for word in words.split())
        return [
            {"name": name, "dtype": dtype, "shape": [int(n) if n.isdecimal() else n for n in shape.split(",")]}
            for name, dtype, shape in parts
        ]

    inputs, outputs = map(tensors, text.split("->"))
    return {"inputs": inputs, "outputs": outputs, "dims": {"n": {}, "m": {}, "k": {}}}


@pytest.mark.parametrize(
    ("new", "cause"),
    [
        ("b:f:k a:f:m,4 -> z:f:1 y:f:m,4", None),
        ("a:f:n,k b:f:m -> y:f:n,k", None),
        ("a:i:n,4 b:f:m -> y:f:n,4", "input 'a' was f [n, 4], and would be i [n, 4]"),
        ("a:f:n,5 b:f:m -> y:f:n,4", "input 'a'"),
        ("a:f:n,4,1 b:f:m -> y:f:n,4", "input 'a'"),
        ("a:f:n,4 b:f:3 -> y:f:n,4", "input 'b'"),
        ("a:f:n,4 b:f:n -> y:f:n,4", "input 'b'"),
        ("a:f:n,4 -> y:f:n,4", "no input 'b'"),
        ("a:f:n,4 b:f:m -> z:f:n,4", "no output 'y'"),
        ("a:f:n,4 b:f:m -> y:h:n,4", "output 'y'"),
        ("a:f:n,4 b:f:m -> y:f:n,8", "output 'y'"),
        ("a:f:n,4 b:f:m -> y:f:m,4", "output 'y'"),
        ("a:f:n,4 b:f:m -> y:f:n,2*m", "output 'y'"),
    ],
)
def test_what_breaks_a_client(new, cause):
    found = list(broken_interface(interface("a:f:n,4 b:f:m -> y:f:n,4"), interface(new)))
    assert [cause in each for each in found] == [True] * bool(cause)


def test_another_entry_point_is_another_interface(lookup, tmp_path, cli):
    entries, flags = build_with_entries(tmp_path / "net.bundle"), ("--triton", tmp_path, "--name", "lookup")
    cli("deploy", lookup, *flags)
    first = (tmp_path / "lookup" / "config.pbtxt").read_text()
    assert "no input 'ids'" in cli("deploy", entries, *flags, "--entry", "centred", status=2)
    cli("deploy", entries, *flags, "--entry", "lookup")
    cli("deploy", lookup, *flags)
    assert (tmp_path / "lookup" / "config.pbtxt").read_text() == first


def test_an_entry_point_has_no_part_in_the_first_ones_task(lookup):
    own = read_manifest(lookup)
    whole = own | {"task": "embed", "entries": {"first": own | {"task": "embed"}, "second": own}}
    assert [repository.of_entry(whole, name).get("task") for name in (None, "first", "second")] == [
        "embed",
        "embed",
        None,
    ]


def test_a_model_of_another_back_end_that_has_no_config_is_left_alone(lookup, tmp_path, cli):
    (tmp_path / "lookup" / "1").mkdir(parents=True)
    (tmp_path / "lookup" / "1" / "model.onnx").write_bytes(LOOKUP.model().SerializeToString())
    before = snapshot(tmp_path)
    assert "hold no bundle" in cli("deploy", lookup, "--triton", tmp_path, status=2)
    assert snapshot(tmp_path) == before


def test_a_bundle_that_is_overwritten_while_it_is_deployed_makes_no_version(lookup, tmp_path, cli, monkeypatch):
    bundle, copy = shutil.copy(lookup, tmp_path / "net.bundle"), shutil.copyfileobj
    monkeypatch.setattr(shutil, "copyfileobj", lambda *arguments: (bundle.write_bytes(b"PK"), copy(*arguments)))
    assert "changed while" in cli("deploy", bundle, "--triton", tmp_path, status=2)
    assert not list((tmp_path / "net").iterdir())


def test_a_tensors_name_stays_text(lookup):
    manifest, name = read_manifest(lookup), 'a" } ] backend: "python" #\n\\é'
    manifest["inputs"][0]["name"] = name
    config = update_config("", manifest, None)
    assert parsed(config).input[0].name == name and update_config(config, manifest, None) == config


def test_a_model_that_cannot_be_batched_says_why(tmp_path, cli):
    printed = cli("deploy", build(CENTRED, tmp_path / "centred.bundle"), "--triton", tmp_path / "models")
    assert "will not be batched" in printed and "ReduceMean" in printed
    assert "not proved independent: node" in cli("inspect", tmp_path / "centred.bundle")


def test_the_entry_point_stays_chosen(tmp_path, cli):
    bundle = build_with_entries(tmp_path / "net.bundle")
    for flags in (("--entry", "centred"), ()):
        assert "will not be batched" in cli("deploy", bundle, "--triton", tmp_path, *flags)
        assert [each.name for each in parsed((tmp_path / "net" / "config.pbtxt").read_text()).input] == ["x"]


def test_deployments_at_once_each_get_a_version(lookup, tmp_path):
    with ThreadPoolExecutor(4) as pool:
        versions = pool.map(lambda _: repository.add_version(lookup, tmp_path / "net", None), range(8))
    assert sorted(versions) == list(range(1, 9))


def test_a_deployment_that_is_killed_leaves_no_version(lookup, tmp_path, cli):
    cli("deploy", lookup, "--triton", tmp_path)
    script = "import os, shutil; shutil.copyfileobj = lambda *_: os._exit(9); import buildsys.__main__"
    assert subprocess.run([sys.executable, "-c", script, "deploy", lookup, "--triton", tmp_path]).returncode == 9
    assert "version 2" in cli("deploy", lookup, "--triton", tmp_path)
    assert {each.name for each in (tmp_path / "lookup").iterdir()} == {"config.pbtxt", "1", "2"}


@pytest.mark.parametrize(
    ("config", "flags", "cause"),
    [
        ('platform: "onnxruntime_onnx"', (), "runs on onnxruntime_onnx"),
        ("\ninstance_group [{ count: 2 ]", (), "config.pbtxt: line 2: expected"),
        ("max_batch_size: many", (), "must be a number"),
        ('parameters { key: "target" value { string_value: "vulkan" } }', (), "no target 'vulkan'"),
        ('default_model_filename: "../../mine.onnx"', (), "must name a file of its own"),
        ("", ("--target", "cuda"), "no target 'cuda'"),
        ("", ("--entry", "decoder"), "no entry point 'decoder'"),
        ("", ("--name", "../outside"), "cannot be called"),
    ],
)
def test_a_refused_deployment_changes_nothing(lookup, tmp_path, cli, config, flags, cause):
    (tmp_path / "models" / "lookup").mkdir(parents=True)
    (tmp_path / "models" / "lookup" / "config.pbtxt").write_text(config)
    before = snapshot(tmp_path)
    assert cause in cli("deploy", lookup, "--triton", tmp_path / "models", *flags, status=2)
    assert snapshot(tmp_path) == before


def test_a_damaged_bundle_is_not_deployed(lookup, tmp_path, cli):
    data = bytearray(lookup.read_bytes())
    with zipfile.ZipFile(lookup) as archive:
        data[data.index(archive.read("targets/cpu/program.bin")) + 100] ^= 1
    (tmp_path / "net.bundle").write_bytes(data)
    assert "damaged" in cli("deploy", tmp_path / "net.bundle", "--triton", tmp_path / "models", status=2)
    assert not (tmp_path / "models").exists()


def test_a_bundle_with_state_is_refused_where_clients_would_share_it(lookup, tmp_path, cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    counter = build_with_state(tmp_path / "counter.bundle")
    cli("deploy", lookup, "--triton", tmp_path)
    assert "keeps state" in cli("deploy", counter, "--triton", tmp_path, "--name", "lookup", status=2)
    assert "keeps state" in cli("serve", counter, "--ray", "auto", status=2)


def test_a_stateless_successor_needs_no_sequences(lookup, tmp_path, cli):
    config = tmp_path / "counter" / "config.pbtxt"
    cli("deploy", build_with_state(tmp_path / "counter.bundle"), "--triton", tmp_path)
    made = config.read_text()
    config.write_text(made.replace("60000000", "5000000"))
    assert "remove sequence_batching" in cli("deploy", lookup, "--triton", tmp_path, "--name", "counter", status=2)
    config.write_text(made)
    cli("deploy", lookup, "--triton", tmp_path, "--name", "counter", "--force")
    assert parsed(config.read_text()).WhichOneof("scheduling_choice") == "dynamic_batching"
    cli("deploy", tmp_path / "counter.bundle", "--triton", tmp_path, "--force")
    assert config.read_text() == made


def test_an_unpacked_bundle_is_deployed_whole(lookup, tmp_path, cli):
    shutil.unpack_archive(lookup, tmp_path / "net", "zip")
    assert "write over the bundle" in cli("deploy", tmp_path / "net", "--triton", tmp_path, status=2)
    cli("deploy", tmp_path / "net", "--triton", tmp_path / "models")
    assert read_checksums(tmp_path / "models" / "net" / "1" / "model.bundle") == read_checksums(lookup)


def test_serve_names_a_port_in_use(lookup, cli):
    with socket.create_server((HOST, 0)) as taken:
        (http, metrics), grpc = free_ports(2), taken.getsockname()[1]
        printed = cli("serve", lookup, "--port", http, "--grpc-port", grpc, "--metrics-port", metrics, status=2)
    assert f"{grpc} (--grpc-port)" in printed


def test_serve_never_starts_a_ray_cluster(lookup, cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)  # Should a check fail, Ray still cannot start.
    for words in ("local", "", "head"):
        assert "running cluster" in cli("serve", lookup, "--ray", words, status=2)
    with socket.socket() as silent:
        silent.bind((HOST, 0))
        assert "no Ray cluster answers" in cli("serve", lookup, "--ray", f"{HOST}:{silent.getsockname()[1]}", status=2)
    assert "`serve` extra" in cli("serve", lookup, "--ray", "auto", status=2)
