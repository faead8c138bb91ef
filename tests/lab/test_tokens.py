import os
import tracemalloc
from pathlib import Path

import jax
import numpy as np
import pytest

from optax_mup._lab import entry
from optax_mup._lab.config import Config
from optax_mup._lab.data import token_files
from optax_mup._lab.data.corpus import Corpus
from optax_mup._lab.train.feed import Feed
from optax_mup._lab.train.mesh import make_mesh
from tests.lab.helpers import CHEAP, TINY, before_step, main, metrics, shard, status, steps_saved


@pytest.fixture(autouse=True)
def _prepared(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("set").mkdir()
    np.tile(np.arange(280, 300, dtype=np.uint16), 20).tofile("set/train.bin")
    np.tile(np.arange(290, 310, dtype=np.uint16), 2).tofile("set/val.bin")


def test_a_folder_validates_on_its_own_file_and_a_file_on_its_end():
    corpus = token_files.load("set", None, 8)
    assert corpus.vocabulary == 310
    assert set(corpus.batch(0, 0, 64, 8).ravel()) == set(range(280, 300))
    assert set(corpus.validation(8, 8).ravel()) == set(range(290, 310))
    alone = token_files.load("set/train.bin", 50304, 8)
    assert (alone.vocabulary, alone.validation(4, 8).max()) == (50304, 299)


WRITERS = {
    "llm.c.bin": (50257, shard),
    "llama.bin": (128256, lambda file, x: shard(file, x, 20240801, 7, "<u4")),
    "uint16.bin": (65536, lambda file, x: x.astype("<u2").tofile(file)),
    "uint32.bin": (262144, lambda file, x: x.astype("<u4").tofile(file)),
    "wide uint32.bin": (2**21, lambda file, x: x.astype("<u4").tofile(file)),
    "small in int32.bin": (65, lambda file, x: x.astype("<i4").tofile(file)),
    "int64.bin": (200019, lambda file, x: x.astype("<i8").tofile(file)),
    "no header.npy": (100278, lambda file, x: x.astype("<u4").tofile(file)),
    "int64.npy": (50257, np.save),
    "uint8.npy": (200, lambda file, x: np.save(file, x.astype("u1"))),
    "big-endian rows.npy": (50257, lambda file, x: np.save(file, x.astype(">u2").reshape(-1, 50))),
}


@pytest.mark.parametrize("name", WRITERS)
def test_each_format_gives_its_tokens(name):
    vocabulary, write = WRITERS[name]
    tokens = np.append(np.random.default_rng(0).integers(vocabulary, size=999), vocabulary - 1)
    write(name, tokens)
    corpus = token_files.load(name, None, 8)
    assert corpus.vocabulary == vocabulary
    np.testing.assert_array_equal(corpus.tokens[:], tokens)
    np.testing.assert_array_equal(corpus.batch(0, 0, 8, 8), Corpus(tokens, 2**21).batch(0, 0, 8, 8))


@pytest.mark.parametrize(
    ("train", "held", "source"),
    [
        ("test/web_train_{:06}.bin", "test/web_val_000000.bin", "test"),
        ("d/web_train_{:06}.bin", "d/web_val_000000.bin", "d/*.bin"),
        ("d/web_train_{:06}.bin", "d/web_val_000000.bin", "d/web_train_*.bin"),
        ("d/train/{}.bin", "d/validation/0.bin", "d"),
        ("d/train/{}.bin", "d/valid/0.bin", "d/train/*"),
        ("d/web_train_{:06}.bin", "d/web_val_000009.bin", "d/web_train_00000[0-3].bin"),
        ("d/training{}.bin", "d/dev.bin", "d"),
        ("d/medieval{}.bin", "d/medieval-val.bin", "d"),
    ],
)
def test_shards_are_split_by_name_and_read_end_to_end(train, held, source):
    pieces = np.split(np.arange(300), [100, 100, 103])
    for i, piece in enumerate(pieces):
        shard(train.format(i), piece)
    shard(held, np.arange(300, 340))
    shard(Path(held).with_name("test.bin" if "*" not in source else ".hidden.bin"), np.full(9, 999))
    corpus = token_files.load(source, None, 8)
    assert corpus.vocabulary == 340
    assert corpus.tokens[:].tolist() == list(range(300))
    assert corpus.tokens[98:106].tolist() == list(range(98, 106))
    assert corpus.held_out[:].tolist() == list(range(300, 340))


def test_the_checksum_notices_a_later_shard(monkeypatch):
    monkeypatch.setattr(token_files, "_SUMMED", 10)
    sums = set()
    for value in (1, 2):
        for i in range(3):
            shard(f"d/{i}.bin", np.full(100, value if i == 1 else 0))
        sums.add(token_files.load("d", 4, 8).checksum)
    assert len(sums) == 2


def test_memory_and_open_files_do_not_grow_with_the_corpus():
    """A terabyte in 1,100 sparse files, which is more than a process may usually hold open."""
    for i in range(1100):
        shard(f"d/train_{i:06}.bin", [], count=5 * 10**8)
        os.truncate(f"d/train_{i:06}.bin", 1024 + 10**9)
    open_before = len(os.listdir("/dev/fd"))
    tracemalloc.start()
    corpus = token_files.load("d", 50304, 1024)
    starts = corpus.starts(0, 10**8, 64, 1024, epochs=True)
    assert corpus.checksum
    assert corpus.windows(corpus.parts[0], starts, 1024).shape == (64, 1025)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 2**25
    assert len(os.listdir("/dev/fd")) <= open_before
    assert starts.max() > 4 * 10**11


@pytest.mark.parametrize("size", [10, 90, 1000, 1031])
def test_an_epoch_predicts_no_token_twice_and_leaves_out_less_than_a_sequence(size):
    corpus, count = Corpus(np.arange(size), size, np.arange(9)), (size - 1) // 8
    starts = np.concatenate([corpus.starts(3, step, 2, 8, epochs=True) for step in range(count)])
    for epoch in starts.reshape(2, count):
        targets = corpus.windows(corpus.parts[0], epoch, 8)[:, 1:]
        assert len(np.unique(targets)) == targets.size >= size - 8
    assert count < 20 or starts[:count].tolist() != starts[count:].tolist()


def test_by_default_a_run_as_long_as_its_corpus_predicts_every_token_once():
    config = Config(steps=25, batch_size=4, context=8)
    batches = Feed(config, Corpus(np.arange(801), 801, np.arange(9)), make_mesh(config)).training(0)
    assert sorted(np.array([*batches])[..., 1:].ravel()) == list(range(1, 801))


@pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")
def test_the_feed_reads_each_sequence_once_and_ahead_of_its_step():
    reads = []

    class Counted(Corpus):
        def windows(self, part, starts, context):
            reads.append(starts.shape)
            return super().windows(part, starts, context)

    config = Config(mesh_fsdp=2, mesh_tensor=2, accumulation_steps=2, context=8, sampling="random")
    batches = Feed(config, Counted(np.arange(999), 999), make_mesh(config)).training(done=5)
    first = next(batches)
    batches.close()
    assert reads == [(2, 4)] * 2 * 3
    expected = Corpus(np.arange(999), 999).batch(0, 5, 16, 8)
    np.testing.assert_array_equal(first, expected.reshape(2, 8, 9))


@pytest.mark.usefixtures("no_run_plots")
def test_a_shard_that_goes_missing_is_never_saved_as_training(capsys):
    flags = CHEAP.replace("--data text.txt", "--tokens set --checkpoint-every 2 --out a")
    with before_step(2, lambda: os.remove("set/train.bin")):
        assert main(flags) == 1
    assert "cannot read the tokens set/train.bin" in capsys.readouterr().err
    assert status("a") == "failed"
    # The reader is at most two batches ahead.
    assert steps_saved("a")[-1] == metrics("a")[-1]["step"] <= 4


@pytest.mark.slow
def test_training_on_tokens_with_every_option_of_the_model(capsys):
    options = "--scan-layers --compute-dtype bfloat16 --accumulation-steps 2 --experts 3 --remat"
    flags = f"train {TINY} --tokens set --steps 30 --rule muon {options} --mesh-fsdp 2"
    assert entry.main(flags.split()) == 0
    assert "400 tokens of set" in capsys.readouterr().out
    first, *_, last = metrics("runs/muon-1")
    assert last["loss"] < 0.2 * first["loss"]
    assert 0 <= last["expert_overload"] <= 0.5


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--tokens absent.bin", "cannot read the tokens absent.bin"),
        ("--tokens ~nobody-at-all", "cannot read the tokens ~nobody-at-all"),
        ("--tokens empty", "has no .bin or .npy file"),
        ("--tokens absent/*.bin", "has no .bin or .npy file"),
        ("--tokens set/train.bin set/val.bin", "put the pattern in quotes"),
        ("--tokens set/v*", "only validation or test files"),
        ("--tokens text.txt", "goes to `--data`"),
        ("--tokens odd.bin", "no token file"),
        ("--tokens short.bin", "has 2,024 bytes, but its header promises 3,024"),
        ("--tokens future.bin", "of version 2"),
        ("--tokens hellaswag.bin", "evaluation questions"),
        ("--tokens torch.bin", "zip archive"),
        ("--tokens float.npy", "holds float64"),
        ("--tokens columns.npy", "Fortran order"),
        ("--tokens ragged.npy", "Python objects"),
        ("--tokens padded.npy", "holds -100"),
        ("--tokens padded32.bin", "holds -100"),
        ("--tokens padded64.bin", "holds -1,"),
        ("--tokens header.npy", "is damaged"),
        ("--tokens with-weights", "uint16 with no header"),
        ("--tokens failed", "failed/1.bin is empty"),
        ("--tokens huge.npy", "the limit for a token is 2,097,151"),
        ("--tokens mixed", "one tokenizer"),
        ("--tokens set/val.bin", "it has 40 tokens, and this `context` needs 170"),
        ("--tokens set --vocabulary 300", "holds the token 309"),
        ("--tokens set --data text.txt", "both name the corpus"),
        ("--vocabulary 100", "text is read as bytes"),
        ("--data set/train.bin", "`--tokens`"),
        ("--data float.npy", "`--tokens`"),
    ],
)
def test_refusals(flags, message, capsys):
    Path("empty").mkdir()
    Path("text.txt").write_text("text" * 500)
    Path("odd.bin").write_bytes(bytes(1001))
    Path("torch.bin").write_bytes(b"PK\x03\x04" * 500)
    shard("short.bin", range(500), count=1000)
    shard("future.bin", range(500), version=2)
    shard("hellaswag.bin", range(500), magic=20240522)
    shard("mixed/0.bin", range(500))
    shard("mixed/1.bin", range(500), 20240801, 7, "<u4")
    np.save("float.npy", np.ones(500))
    np.save("columns.npy", np.ones((50, 10), int).T)
    np.save("ragged.npy", np.array([[1], [2, 3]], object))
    np.save("padded.npy", np.tile([5, -100], 250))
    np.tile(np.int32([5, 7, -100]), 250).tofile("padded32.bin")
    np.tile(np.int64([5, 7, -1]), 250).tofile("padded64.bin")
    Path("header.npy").write_bytes(Path("float.npy").read_bytes().replace(b"}", b"("))
    for folder, content in {"with-weights": b"weights!" * 99, "failed": b""}.items():
        shard(f"{folder}/0.bin", range(500))
        Path(folder, "1.bin").write_bytes(content)
    np.save("huge.npy", np.full(500, 2**40))
    np.full(500, 200, np.uint16).tofile("set/train.bin")
    assert entry.main(f"train {TINY} {flags}".split()) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not Path("runs").exists()
