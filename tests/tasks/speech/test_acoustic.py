"""The acoustic model, and the Kaldi and MXNet files that it reads."""

import gzip
import struct
import tarfile

import kaldi_native_io
import numpy as np
import pytest
from corpora import tiny, utterances, write_archive, write_kaldi_folder, write_lines
from hypothesis import given
from hypothesis import strategies as st
from support import EXACT, assert_same_run, needs_posix

import seqloom
from seqloom import InputError
from seqloom.api.configuring import make_builder, read_recipe
from seqloom.api.training import check
from seqloom.formats.audio.samples import Clip, Reading
from seqloom.formats.kaldi.archives import index_table
from seqloom.formats.kaldi.locations import InputFile, Locator
from seqloom.formats.kaldi.records import read_labels, read_matrix
from seqloom.tasks.speech.acoustic.alignments import SpeakerStatistics
from seqloom.tasks.speech.recognition.filterbanks import filterbanks

pytestmark = pytest.mark.quick


def table(specifier, reader=read_matrix, allow=False):
    with Locator(allow, "utf-8") as locator:
        return {
            key: entry.read() for key, entry in index_table(str(specifier), reader, locator).items()
        }


def as_kaldi_reads(specifier):
    with kaldi_native_io.SequentialFloatMatrixReader(specifier) as reader:
        return {key: value.copy() for key, value in reader}


def assert_same_tables(found, wanted, tolerance=1e-5):
    assert list(found) == list(wanted) != []
    for key in wanted:
        np.testing.assert_allclose(found[key], wanted[key], rtol=tolerance, atol=tolerance)


@pytest.fixture
def refusal(data, tmp_path):
    """What `check` says about a folder with these features and labels."""

    def run(features, labels, changes=None):
        folder = write_kaldi_folder(tmp_path / "bad", features, labels)
        with pytest.raises(InputError) as error:
            check(
                "acoustic",
                tiny(
                    "acoustic", data, {"data.train": folder, "data.valid": None} | (changes or {})
                ),
            )
        return str(error.value)

    return run


@pytest.mark.parametrize(
    ("ours", "kaldis"),
    [
        *(
            (f"feats.{kind}.{form}", f"feats.{kind}.decoded.ark")
            for kind in ("cm", "cm2", "cm3")
            for form in ("ark", "scp")
        ),
        *((name, "feats.fm.ark") for name in ("feats.fm.scp", "feats.text.ark", "feats.text.scp")),
        ("ranges.scp", "expected.ranges.ark"),
    ],
)
def test_matrices_read_as_kaldi_reads_them(ours, kaldis, real):
    assert_same_tables(
        table(real / "kaldi/formats" / ours), as_kaldi_reads(f"ark:{real}/kaldi/formats/{kaldis}")
    )


def test_labels_in_every_form(real):
    formats = real / "kaldi/formats"
    wanted = table(formats / "pdf.text.ark", read_labels)
    assert wanted["george-0-00"][:3].tolist() == [57, 58, 59]
    for name in "pdf.ark", "pdf.scp", "post.hard.ark":
        assert_same_tables(table(formats / name, read_labels), wanted)
    for name in "post.soft.ark", "post.soft.text.ark":
        with pytest.raises(InputError, match="george-0-00.*one pdf of weight 1"):
            table(formats / name, read_labels)
    assert len(table(real / "kaldi/fsdd/test/ali.gz", read_labels)) == 250


def test_speaker_statistics_normalise(real):
    formats, locator = real / "kaldi/formats", Locator(False, "utf-8")
    statistics = SpeakerStatistics.read(f"ark:{formats}/cmvn.utt.ark", None, locator)
    for entry in index_table(f"{formats}/feats.fm.ark", read_matrix, locator).values():
        normalised = statistics.normalise(entry, entry.read())
        assert np.allclose([normalised.mean(0), normalised.std(0) - 1], 0, atol=1e-3)


def test_filterbanks_are_kaldis(real, tmp_path):
    with tarfile.open(real / "fsdd/recordings.tar.gz") as archive:
        (path := tmp_path / "a.wav").write_bytes(
            archive.extractfile("recordings/0_george_0.wav").read()
        )
    wanted = table(real / "kaldi/formats/feats.fm.ark")["george-0-00"]
    found = filterbanks(Reading(Clip("", InputFile("a", path))).blocks(8000), 8000, 40)
    np.testing.assert_allclose(np.concatenate([*found]), wanted, atol=2e-3)


def test_tables_are_joined_by_key_and_lengths_must_agree(refusal, data, tmp_path):
    features = {"u1": np.ones((10, 5)), "u2": np.ones((9, 5))}
    labels = {"u2": [1] * 10, "u1": [0] * 9}
    assert "u1: 10 frames but 9 labels; data.length_tolerance" in refusal(features, labels)
    found = check(
        "acoustic",
        {
            "data.train": tmp_path / "bad",
            "data.valid": tmp_path / "bad",
            "data.length_tolerance": 1,
        },
    )
    assert found["train"]["tokens"] == 18


def test_labels_must_be_classes(refusal):
    features = {"u1": np.ones((2, 5)), "u2": np.zeros((2, 5))}
    message = refusal(features, {"u1": [0, 4], "u2": [0, 1]}, {"model.classes": 4})
    assert "utterance u1: label 4" in message
    assert "Transition ids are not pdf ids" in message


def test_every_faulty_utterance_is_named_with_its_file(refusal):
    features = {
        "u1": np.ones((2, 5)),
        "u2": np.array([[1.0] * 5, [np.nan] * 5]),
        "u3": np.ones((2, 6)),
    }
    message = refusal(features, dict.fromkeys(features, (0, 1)))
    assert "feats.ark, utterance u2: frame 1 has a feature that is NaN" in message
    assert "feats.ark, utterance u3: its features are 6 wide, but 5" in message


@pytest.mark.parametrize("name", ["x.ark", "x.scp"])
def test_a_cut_off_archive_is_named_with_its_utterance(name, tmp_path, capfd):
    path = write_archive(tmp_path / "x.ark", {"u1": np.ones((3, 2)), "u2": np.ones((3, 2))})
    path.write_bytes(path.read_bytes()[:-5])
    with pytest.raises(InputError, match="x.ark, utterance u2: the file ends"):
        table(tmp_path / name)
    assert not capfd.readouterr().err


@given(st.data())
def test_damaged_archives_are_read_or_refused(tmp_path_factory, draws):
    reader, records = draws.draw(
        st.sampled_from([(read_matrix, [np.ones((2, 3))] * 2), (read_labels, [[1, 2, 3]] * 2)])
    )
    path = write_archive(
        tmp_path_factory.getbasetemp() / "damaged.ark", dict(zip("ab", records, strict=True))
    )
    content = bytearray(path.read_bytes())
    content[draws.draw(st.integers(0, len(content) - 1))] = draws.draw(st.integers(0, 255))
    path.write_bytes(content[: draws.draw(st.integers(0, 2 * len(content)))])
    try:
        assert len(table(path, reader)) <= 2
    except InputError as error:
        assert "damaged.ark" in str(error)


def test_ranges_include_their_end(tmp_path):
    write_archive(tmp_path / "x.ark", {"eleven-long": (matrix := np.arange(12.0).reshape(4, 3))})
    found = table(write_lines(tmp_path / "r.scp", ["a x.ark:12[1:2]", "", "b\tx.ark:12[:,0:1] "]))
    assert_same_tables(found, {"a": matrix[1:3], "b": matrix[:, :2]})
    for line, message in ("a x.ark:12[2:9]", "range"), ("a x.ark:12\na x.ark:12", "twice"):
        with pytest.raises(InputError, match=message):
            table(write_lines(tmp_path / "r.scp", [line]))


def test_relative_paths_are_tried_from_three_folders_in_turn(tmp_path, monkeypatch):
    (own := tmp_path / "parent/own").mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    index = write_lines(own / "index.scp", ["a x.ark:2"])
    with pytest.raises(InputError, match="index.scp, line 1, utterance a: cannot find 'x.ark'"):
        table(index)
    for value, folder in enumerate([own.parent, own, tmp_path]):
        write_archive(folder / "x.ark", {"a": np.full((1, 1), value)})
        assert table(index)["a"] == value


@needs_posix
def test_commands_run_only_when_allowed_and_must_succeed(tmp_path):
    archive, mark = write_archive(tmp_path / "x.ark", {"a": np.ones((2, 2))}), tmp_path / "ran"
    index = write_lines(tmp_path / "c.scp", [f"a touch {mark}; tail -c +3 {archive} |"])
    for specifier in index, f"ark:touch {mark}; cat {archive} |":
        with pytest.raises(InputError, match="data.allow_commands=true"):
            table(specifier)
    assert not mark.exists()
    assert_same_tables(table(index, allow=True), table(f"ark,s,cs:cat {archive} |", allow=True))
    with pytest.raises(InputError, match="failed with status 1"):
        table("ark:false |", allow=True)
    with pytest.raises(InputError, match="command line only"):
        read_recipe(
            write_lines(tmp_path / "r.toml", ['task = "acoustic"', "data.allow_commands = true"])
        )


@pytest.mark.parametrize("form", ["kaldi", "htk", "htk_little"])
def test_list_files_train_like_the_folder(form, train, trained, tmp_path):
    (features, labels), lines, order = utterances(26, 0), [], ">" if form == "htk" else "<"
    for key, frames in features.items():
        if form == "kaldi":
            archive = write_archive(tmp_path / f"{key}.ark", {key: frames})
            (tmp_path / f"{key}.gz").write_bytes(gzip.compress(archive.read_bytes()))
            write_lines(
                tmp_path / f"{key}.post",
                [key + "".join(f" [ {label} 1 ]" for label in labels[key])],
            )
            lines += [f"NO_FEATURE_TRANSFORM  ark:{key}.gz", f"ark,t:{key}.post", ""]
        else:
            (tmp_path / f"{key}.htk").write_bytes(
                struct.pack(f"{order}iihh", len(frames), 100000, 20, 9)
                + frames.astype(f"{order}f4").tobytes()
            )
            lines += [f"{key}.htk", write_lines(tmp_path / f"{key}.txt", labels[key]).name]
    assert_same_run(
        train(
            "acoustic", {"data.train": write_lines(tmp_path / "list", lines), "data.format": form}
        ),
        trained("acoustic"),
    )


def test_streams_reset_only_the_row_whose_utterance_ended(train, data):
    run = train("acoustic", EXACT)
    in_chunks = seqloom.load(run).evaluate(data / "train-kaldi", batch_size=3)
    assert in_chunks == pytest.approx(
        seqloom.load(run, overrides={"batch.window": 0}).evaluate(data / "train-kaldi"), rel=1e-9
    )


@pytest.mark.parametrize(
    "output",
    [
        "ark:{0}/o.ark",
        "ark,t:{0}/o.ark",
        "ark,scp:{0}/o.ark,{0}/o.scp",
        "ark,t:-",
        pytest.param("ark:| cat > {0}/o.ark", marks=needs_posix),
    ],
)
def test_forward_undoes_the_delay_and_divides_by_the_priors(output, trained, data, tmp_path, cli):
    run = trained("acoustic")
    result = cli(
        "forward",
        run.path,
        "--features",
        f"scp:{data}/valid-kaldi/feats.scp",
        "--output",
        output.format(tmp_path),
        "data.allow_commands=true",
    )
    if output.endswith("-"):
        (tmp_path / "o.ark").write_text(result.out)
    found = as_kaldi_reads(f"scp:{tmp_path}/o.scp" if "scp" in output else f"ark:{tmp_path}/o.ark")
    counts = np.bincount(np.concatenate([*utterances(26, 0)[1].values()]))
    labels = utterances(7, 1)[1]
    posteriors = np.concatenate([found[key] for key in labels]) + np.log(counts / counts.sum())
    wanted = np.concatenate([*labels.values()])
    assert -posteriors[np.arange(len(wanted)), wanted].mean() == pytest.approx(
        run.valid["loss"], rel=1e-4
    )


def test_a_fault_that_is_read_ahead_is_raised_in_its_turn(trained, tmp_path, monkeypatch):
    monkeypatch.setattr("seqloom.tasks.speech.features._GROUP_FRAMES", 1)
    features = utterances(4, 0)[0]
    *sound, last = features
    features[last][1, 0] = np.nan
    archive = write_archive(tmp_path / "x.ark", features)
    found = seqloom.load(trained("acoustic")).log_likelihoods(f"ark:{archive}")
    assert [next(found)[0] for _ in sound] == sound
    with pytest.raises(InputError, match=f"utterance {last}: frame 1 has a feature that is NaN"):
        next(found)


def test_forward_never_overwrites_its_input(trained, tmp_path, cli):
    archive = write_archive(tmp_path / "x.ark", utterances(2, 0)[0])
    words = "--features", f"scp:{tmp_path}/x.scp", "--output", f"ark:{archive}"
    assert "is also an input" in cli("forward", trained("acoustic").path, *words, status=2).err
    assert len(table(archive)) == 2


def test_the_acoustic_model_learns_and_an_unseen_class_stays_finite(train, data):
    run = train(
        "acoustic",
        {"model.classes": 6, "train.steps": 120, "optimizer.lr": 0.03, "model.dropout": 0},
    )
    assert run.valid["frame_accuracy"] > 0.9
    for _, matrix in seqloom.load(run).log_likelihoods(str(data / "valid-kaldi")):
        assert matrix.shape[1] == 6
        assert np.isfinite(matrix).all()
        assert (matrix[:, 4:] < 0).all()


def test_normalising_by_speaker(train, tmp_path, cli):
    features, labels = utterances(6, 0)
    frames, runs = np.concatenate([*features.values()]), []
    for shift in 0, 50:
        folder = write_kaldi_folder(
            tmp_path / str(shift), {key: x + shift for key, x in features.items()}, labels
        )
        write_archive(
            folder / "cmvn.ark",
            {
                "ann": [
                    [*(frames + shift).sum(0), len(frames)],
                    [*((frames + shift) ** 2).sum(0), 0],
                ]
            },
        )
        write_lines(folder / "utt2spk", [f"{key} ann" for key in features])
        runs.append(
            train(
                "acoustic",
                {
                    "data.train": folder,
                    "data.valid": folder,
                    "features.normalise": "speaker",
                    "train.steps": 1,
                },
            )
        )
    assert runs[0].valid["loss"] == pytest.approx(runs[1].valid["loss"], rel=1e-3)
    words = (
        "forward",
        runs[1].path,
        "--features",
        f"scp:{folder}/feats.scp",
        "--output",
        f"ark:{tmp_path}/o.ark",
    )
    assert "needs --cmvn" in cli(*words, status=2).err
    cli(*words, "--cmvn", f"scp:{folder}/cmvn.scp", "--utt2spk", f"ark:{folder}/utt2spk")
    assert list(table(tmp_path / "o.ark")) == list(features)


CFG = """[data]
kaldi_root = /opt/kaldi
train = list
dev = list
xdim = 5
ydim = 5

[Arch]
num_hidden = 12  # cells
NUM_HIDDEN_PROJ = 6
num_lstm_layer = 1

[train]
batch_size = 4
buckets = 5, 10
truncate_len = 3
num_epoch = 1
initializer = Xavier
context = cpu0
"""


@pytest.mark.parametrize(
    ("method", "optimizer"), [("truncated-bptt", "speechSGD"), ("bucketing", "adam")]
)
def test_the_original_cfg_file_is_a_recipe(method, optimizer, data, tmp_path, caplog):
    write_lines(
        tmp_path / "list",
        [
            f"NO_FEATURE_TRANSFORM scp:{data}/valid-kaldi/feats.scp",
            f"ark:{data}/valid-kaldi/pdf.ark",
        ],
    )
    path = write_lines(
        tmp_path / "default.cfg", [CFG, f"method = {method}", f"optimizer = {optimizer}"]
    )
    settings = make_builder(read_recipe(path)).settings
    shape = settings.model
    assert (shape.classes, shape.projection, shape.init) == (4, 6, "xavier")
    assert (settings.batch.window, settings.batch.buckets) == (
        (0, [5, 10]) if method == "bucketing" else (3, 0)
    )
    assert "data.kaldi_root is not used" in caplog.text
    run = seqloom.train(path, tmp_path / "run", {"train.report": False})
    scored = dict(seqloom.load(run).log_likelihoods(f"scp:{data}/valid-kaldi/feats.scp"))
    assert [matrix.shape[1] for matrix in scored.values()] == [4] * 7


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("momentun = 1", "did you mean train.momentum"),
        ("method = simple", "simple is not supported"),
        ("decay_factor = 1", "divide_by"),
        ("oops", r"line\s+21"),
    ],
)
def test_faults_in_a_cfg_file_are_named(line, message, tmp_path):
    with pytest.raises(InputError, match=message):
        make_builder(read_recipe(write_lines(tmp_path / "a.cfg", [CFG, line])))


def test_an_empty_cfg_file_is_not_taken_for_the_defaults(tmp_path):
    with pytest.raises(InputError, match="holds no settings"):
        read_recipe(write_lines(tmp_path / "a.cfg", []))


def test_forward_takes_mxnets_list_of_features(trained, data, tmp_path, cli):
    listing = write_lines(
        tmp_path / "test.feats", [f"NO_FEATURE_TRANSFORM scp:{data}/valid-kaldi/feats.scp"]
    )
    outputs = [
        cli("forward", trained("acoustic").path, "--features", given, "--output", "ark,t:-").out
        for given in (listing, data / "valid-kaldi")
    ]
    assert outputs[0] == outputs[1] != ""


@pytest.mark.parametrize("options", ["", "ark:", "ark,t:", "ark,s,cs:"])
def test_utt2spk_is_a_path_or_a_specifier(options, tmp_path):
    write_archive(tmp_path / "cmvn.ark", {"s": [[3, 2], [9, 0]]})
    write_lines(tmp_path / "utt2spk", ["u s"])
    with Locator(False, "utf-8") as locator:
        read = SpeakerStatistics.read(
            f"{tmp_path}/cmvn.ark", f"{options}{tmp_path}/utt2spk", locator
        )
    assert read.speakers == {"u": "s"}
