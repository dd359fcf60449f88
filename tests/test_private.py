"""The tables of private names are complete and true, and hooks nest."""

import ast
import functools
import inspect
import pkgutil
import re
import types

import pytest
import tensorflow as tf

from keras_xla_dist.core.private.hooks import hooked
from keras_xla_dist.core.private.names import Field
from keras_xla_dist.core.private.tf_private import tf_private
from keras_xla_dist.integration.data.pipelines import Pipeline
from keras_xla_dist.integration.keras_private import keras_private
from keras_xla_dist.integration.saving.hub_private import hub_private
from tests.support import ROOT

TABLES = {"tf_private": tf_private, "keras_private": keras_private, "hub_private": hub_private}
SOURCES = {
    path: path.read_text()
    for path in (ROOT / "keras_xla_dist").rglob("*.py")
    if path.stem not in TABLES
}
SUFFIX_METHODS = "endswith", "removesuffix"
OWN_ATTRIBUTES = r"_kxd_\w*|_xla_engine"
PRIVATE_PATH = r"keras(_hub)?\.src|tensorflow\.(python|core|compiler)|__internal__|noqa: SLF"


def assert_in_place(table):
    assert table.moved() == []
    for entry in (*table.spelled_out, *table.names.values()):
        if isinstance(entry, Field):
            module = inspect.getmodule(pkgutil.resolve_name(entry.owner_path))
            assert entry.name in inspect.getsource(module), entry.path


@pytest.mark.versions
@pytest.mark.parametrize("name", ["tf_private", "keras_private"])
def test_every_private_name_is_where_we_look_for_it(name):
    assert_in_place(TABLES[name])


@pytest.mark.versions
def test_the_stages_of_a_dataset_are_known_by_the_names_of_their_classes():
    rows = tf.data.Dataset.range(4)
    hidden = tf.data.experimental.from_variant(
        tf.data.experimental.to_variant(rows), rows.element_spec
    )
    assert [Pipeline(dataset).draws() for dataset in (rows, hidden)] == [False, None]
    assert Pipeline(rows.shard(2, 1)).contents == ["shard 1"]


def stray_texts(source):
    """Returns the texts that spell a private attribute. Ruff finds those that are not in quotes."""
    nodes = list(ast.walk(ast.parse(source)))
    own = {node.name for node in nodes if isinstance(node, ast.ClassDef)}
    own |= {ast.unparse(node.target) for node in nodes if isinstance(node, ast.AnnAssign)}
    suffixes = {
        part
        for node in nodes
        if isinstance(node, ast.Call) and getattr(node.func, "attr", "") in SUFFIX_METHODS
        for part in ast.walk(node)
    }
    after_a_field = {p for n in nodes if isinstance(n, ast.JoinedStr) for p in n.values[1:]}
    texts = {n.value for n in set(nodes) - suffixes - after_a_field if isinstance(n, ast.Constant)}
    private = rf"(?!{OWN_ATTRIBUTES})_[A-Za-z]\w*"
    return [text for text in texts - own if isinstance(text, str) and re.fullmatch(private, text)]


def test_no_private_name_is_spelled_outside_the_tables():
    assert stray_texts('getattr(layer, "_layers"), vars(op)["_kxd_note"]') == ["_layers"]
    for path, source in SOURCES.items():
        assert stray_texts(source) == [] and not re.search(PRIVATE_PATH, source), path


@pytest.mark.parametrize("name", TABLES)
def test_every_entry_of_a_table_is_used(name):
    text, table = "".join(SOURCES.values()), TABLES[name]
    assert set(table.names) - set(re.findall(rf"\b{name}\.(\w+)", text)) == set()
    words = set(re.findall(r'(?:[."]|def )(\w+)', text))
    assert {entry.name for entry in table.spelled_out} - words == set()


def test_nested_hooks_chain_and_one_that_is_entered_again_replaces_itself():
    def stock(text):
        return text

    def append(suffix, original, text):
        return original(text + suffix)

    library = types.SimpleNamespace(say=stock)
    with hooked(library, "say", functools.partial(append, "a")):
        with hooked(library, "say", lambda original, text: original(text + "b")):
            assert library.say("") == "ba"
            with hooked(library, "say", functools.partial(append, "c")):
                assert library.say("") == "bc"
        assert library.say("") == "a"
    assert library.say is stock
