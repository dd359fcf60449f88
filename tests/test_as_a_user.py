"""Installs the package, and runs its commands, examples, notebooks and documented code."""

import os
import re
import shutil
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.support import ROOT, run_python

pytestmark = pytest.mark.slow

TRAIN = """
import keras, numpy as np, tensorflow as tf, keras_xla_dist as kxd, pathlib, sys
assert pathlib.Path(kxd.__file__).is_relative_to(sys.prefix)
assert pathlib.Path(kxd.__file__).with_name("py.typed").exists()
cpu = tf.config.list_physical_devices("CPU")[0]
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope():
    model = kxd.accelerate(keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)]))
    model.compile("sgd", "mse", jit_compile=True)
print(*model.fit(np.ones((8, 2)), np.full(8, 9.0), epochs=2, verbose=0).history["loss"])
"""


@pytest.fixture(autouse=True)
def _outside_the_tests(monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)


@pytest.fixture
def optimised(monkeypatch):
    """Keeps only the cache of compiled code, which the manual recommends."""
    monkeypatch.delenv("XLA_FLAGS")


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_trains_outside_the_checkout(source, tmp_path, optimised):
    if source == "wheel":
        ignored = shutil.ignore_patterns(".*", "build", "*.egg-info")
        shutil.copytree(ROOT, tmp_path / "source", ignore=ignored)
        run_python("-m", "uv", "build", "--wheel", "--out-dir", tmp_path, tmp_path / "source")
        (requirement,) = tmp_path.glob("*.whl")
    else:
        requirement = f"keras-xla-dist @ git+{ROOT.as_uri()}"
    python = tmp_path / "environment" / "bin" / "python"
    run_python("-m", "uv", "venv", "--python", sys.executable, tmp_path / "environment")
    # The wheel proves the requirements. The other borrows this environment's, which are compiled.
    borrowed = {"PYTHONPATH": sysconfig.get_path("purelib")} if source == "git" else {}
    options = ["--no-deps"] if borrowed else []
    run_python("-m", "uv", "pip", "install", "--python", python, *options, requirement)
    output = run_python("-c", TRAIN, python=python, cwd=tmp_path, **borrowed)
    first, second = map(float, output.split())
    assert second < first
    shutil.rmtree(tmp_path / "environment")


@pytest.mark.parametrize(("installer", "extras"), [("uv", ""), ("uv", "[nlp]"), ("pip", "[nlp]")])
def test_an_installer_takes_the_newest_tensorflow_of_the_range(installer, extras, tmp_path):
    ignored = shutil.ignore_patterns(".*", "build", "*.egg-info")
    source = shutil.copytree(ROOT, tmp_path / "source", ignore=ignored)
    declared = re.search(r"^ +(tensorflow>\S+)", (ROOT / "setup.cfg").read_text(), re.M)[1]
    (tmp_path / "alone.txt").write_text(declared)
    (tmp_path / "ours.txt").write_text(f"{source}{extras}")

    def tensorflow_for(name, installer):
        if installer == "uv":
            output = run_python("-m", "uv", "pip", "compile", "-p", sys.executable, tmp_path / name)
        else:
            options = "--dry-run", "--ignore-installed", "--no-color"
            output = run_python("-m", "pip", "install", *options, "-r", tmp_path / name)
        return re.findall(r"\btensorflow(?:==|-)(\d[\d.]*\d)\s", output)[-1]

    assert tensorflow_for("ours.txt", installer) == tensorflow_for("alone.txt", "uv")


RESUMED = """
import runpy, sys, keras, numpy as np, tensorflow as tf, keras_xla_dist as kxd
cpu = tf.config.list_physical_devices("CPU")[0]
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 3)
example = runpy.run_path("examples/fine_tune.py")
train, _ = example["load_data"]()
model = example["train_and_test"](tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]))
model.save_weights(sys.argv[1])
saved, weights = model.optimizer.variables[2].numpy(), model.get_weights()
del model
tf.distribute.MirroredStrategy._collective_key_base = 100_000
model = example["make_model"](tf.distribute.MirroredStrategy(["CPU:0", "CPU:1", "CPU:2"]))
model.load_weights(sys.argv[1])
table = model.optimizer.variables[2]
assert [len(block.numpy()) for block in table.value.values] == [10174] * 3
assert saved.any() and np.array_equal(table.numpy(), saved)
model.jit_compile = False
assert all(map(np.array_equal, model.get_weights(), weights))
model.fit(train[0][:16], train[1][:16], verbose=0)
# Adam's momentum decays for the words that the batch lacks, and takes a gradient for the others.
has_decayed = np.isclose(table.numpy(), 0.9 * saved, 1e-5, 1e-12).all(axis=1)
words = np.unique(model.preprocessor(train[0][:16])["token_ids"])
assert set(np.flatnonzero(~has_decayed)) - {0} == set(words) - {0}
print("resumed at step", model.optimizer.iterations.numpy())
"""


def test_the_pretrained_preset_learns_sharded_and_resumes_on_three_replicas(tmp_path, optimised):
    output = run_python("-c", RESUMED, tmp_path / "state.weights.h5")
    (tmp_path / "state.weights.h5").unlink()
    assert "resumed at step 41" in output
    assert "0 fallbacks" in output
    assert float(re.search(r"accuracy: ([\d.]+) \(chance is 0.25\)", output)[1]) > 0.5


def test_the_horovod_example_learns():
    script = "examples/horovod_pretraining.py"
    output = run_python(
        "-m",
        "keras_xla_dist",
        "launch",
        "-n",
        2,
        script,
        "--steps",
        40,
        PYTHONWARNINGS="error:Part of this step",
    )
    losses = [
        float(loss) for loss in re.findall(r"\[0\] step \d+: loss ([\d.]+), gradient", output)
    ]
    assert len(losses) == 5 and losses[-1] < 0.7 * losses[0]


def test_the_ray_example_trains_on_a_local_cluster(optimised):
    local = {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_DEDUP_LOGS": "0",
    }
    script = """
import ray, runpy
ray.init(num_cpus=3, include_dashboard=False, _node_ip_address="127.0.0.1")
runpy.run_path("examples/ray_train.py", run_name="__main__")
"""
    output = run_python("-c", script, **local)
    chief, other = re.findall(r"2 replicas: loss went from ([\d.]+) to ([\d.]+)", output)
    assert chief == other and float(chief[1]) < float(chief[0]) / 4


TOKENIZERS = {
    "distilbert/distilbert-base-uncased": ("tokenizer_config.json", "vocab.txt"),
    "distilbert/distilgpt2": ("merges.txt", "vocab.json"),
}


def with_shallow_presets(code, folder):
    """Has `code` load only the first block of its pretrained models. The example trains all."""

    def shallow(match):
        from huggingface_hub import hf_hub_download

        name, preset = match[1], folder / match[1]
        preset.mkdir(parents=True)
        for file in ("model.safetensors", *TOKENIZERS[name]):
            (preset / file).symlink_to(hf_hub_download(name, file))
        config = Path(hf_hub_download(name, "config.json")).read_text()
        (preset / "config.json").write_text(re.sub(r'("n_layers?"): \d+', r"\1: 1", config))
        return repr(str(preset))

    return re.sub(r'"hf://(\S+)"', shallow, code)


def test_the_language_model_example_learns_within_its_limit_and_generates(tmp_path, optimised):
    preset = with_shallow_presets('"hf://distilbert/distilgpt2"', tmp_path).strip("'")
    sizes = "--rows", 4, "--length", 64, "--steps", 3, "--limit", 215e6
    output = run_python("examples/language_model.py", "--preset", preset, *sizes)
    before, after = re.search(r"loss: ([\d.]+) before, ([\d.]+) after", output).groups()
    assert float(after) < float(before) and "fits the limit of 215 MB" in output
    assert re.search(r"Generated: Return the number of\s*\S", output)


def test_the_sharded_example_learns_and_its_preset_predicts_alike_in_stock_keras(
    tmp_path, optimised
):
    preset = with_shallow_presets('"hf://distilbert/distilgpt2"', tmp_path).strip("'")
    sizes = "--rows", 2, "--length", 32, "--steps", 3
    output = run_python("examples/sharded_weights.py", "--preset", preset, *sizes)
    before, after = re.search(r"loss: ([\d.]+) before, ([\d.]+) after", output).groups()
    assert float(after) < float(before) and "Sharded weights: " in output
    assert float(re.search(r"differ by (\S+) of the largest", output)[1]) < 1e-5


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_notebooks_run(path, tmp_path, monkeypatch):
    import nbclient
    import nbformat

    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    notebook = nbformat.read(path, as_version=4)
    for cell in notebook.cells:
        cell.source = with_shallow_presets(cell.source, tmp_path)
    nbclient.NotebookClient(
        notebook, timeout=600, resources={"metadata": {"path": tmp_path}}
    ).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("XLA region" in output.get("data", {}).get("text/html", "") for output in outputs)


def python_blocks(path):
    """Returns a page's code. Blocks marked `py` show code for other libraries or machines."""
    return re.findall(r"^```python\n(.*?)^```", path.read_text(), re.DOTALL | re.MULTILINE)


PAGES = [
    path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))] if python_blocks(path)
]


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.stem)
def test_documented_code_runs(page, tmp_path):
    two_cpus = """
import warnings, tensorflow as tf
warnings.filterwarnings("error", "Part of this step|About .* of this step's arithmetic")
cpu = tf.config.list_physical_devices("CPU")[0]
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
"""
    code = "\n".join([two_cpus, *python_blocks(page), "print('the end')"])
    (tmp_path / "page.py").write_text(with_shallow_presets(code, tmp_path))
    assert run_python("page.py", cwd=tmp_path).endswith("the end\n")
