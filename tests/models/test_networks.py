import copy
from dataclasses import replace
from functools import partial

import numpy as np
import polars as pl
import pytest
import torch
from sklearn.metrics import roc_auc_score

from housecall_models.conan import algorithm, augmentation
from housecall_models.conan.explain import EXPLAINED_PATIENT_COUNT, write_explanation
from housecall_models.conan.network import Conan, build_classifier_head
from housecall_models.conan.options import ConanOptions
from housecall_models.neural import batches, training
from housecall_models.neural.losses import compute_focal_loss
from housecall_models.nnpu import model as nnpu
from housecall_models.retain import model as retain
from housecall_models.shared import omop
from housecall_models.shared.visits import Histories
from tests.support.cohort_factories import CohortBuilder
from tests.support.model_runner import FAST_TRAINING_OPTIONS
from tests.support.padded_reference import PaddedConan

TOKEN_COUNT = 40
CPU = torch.device("cpu")
SMALL_OPTIONS = ConanOptions(**FAST_TRAINING_OPTIONS["conan"])
NETWORK_FACTORIES = {
    "conan": partial(Conan, TOKEN_COUNT, replace(SMALL_OPTIONS, layers=2)),
    "retain": partial(retain.Retain, TOKEN_COUNT, retain.RetainOptions(width=16)),
    "nnpu": partial(nnpu.Perceptron, TOKEN_COUNT, nnpu.NnpuOptions(width=16)),
}
TRAINERS = {
    "conan": (algorithm.train, ConanOptions),
    "retain": (retain.train, retain.RetainOptions),
    "nnpu": (nnpu.train, nnpu.NnpuOptions),
}


@pytest.fixture(autouse=True)
def _use_one_thread():
    # Networks this small are slower with a second thread.
    torch.set_num_threads(1)


def build_histories(people):
    visits = [visit for person in people for visit in person]
    starts = [np.cumsum([0, *map(len, sequences)]) for sequences in (visits, people)]
    return Histories(np.concatenate(visits), *starts)


@pytest.fixture(scope="module")
def people():
    rng = np.random.default_rng(0)
    return [
        [rng.choice(TOKEN_COUNT - 1, rng.integers(1, 15), replace=False) + 1 for _ in range(length)]
        for length in (1, 30, 2, 7, 5, 1, 12, 3)
    ]


def build_untrained_network(name):
    """Build a network with large weights, so that any change of input changes the output."""
    torch.manual_seed(0)
    network = NETWORK_FACTORIES[name]()
    for parameter in network.parameters():
        parameter.data *= 3
    return network.eval()


def compute_logits(network, people):
    return training.compute_outputs(network, build_histories(people)).numpy()


def approximate(expected):
    return pytest.approx(expected, abs=2e-5)


@pytest.mark.parametrize("name", NETWORK_FACTORIES)
def test_score_does_not_depend_on_code_order_padding_or_batch_composition(
    name, people, monkeypatch
):
    network = build_untrained_network(name)
    batch_logits = compute_logits(network, people)
    assert batch_logits.std() > 0.01
    reordered = [[visit[::-1] for visit in person] for person in people]
    assert compute_logits(network, reordered) == approximate(batch_logits)
    assert [compute_logits(network, [person])[0] for person in people] == approximate(batch_logits)
    # Use a single bucket, which pads everything to the longest length.
    monkeypatch.setitem(batches.BUCKET_GROWTH_BY_DEVICE, "cpu", (1000, 1000))
    assert compute_logits(network, people) == approximate(batch_logits)


def test_packed_batches_give_the_outputs_and_gradients_of_padded_ones(people):
    results = []
    for network in (
        build_untrained_network("conan"),
        PaddedConan(build_untrained_network("conan")),
    ):
        outputs = network.double()(batches.Batch(build_histories(people), CPU))
        outputs.square().sum().backward()
        results.append([outputs, *(parameter.grad for parameter in network.parameters())])
    torch.testing.assert_close(*results)


def test_patient_encoder_matches_pytorch_bidirectional_lstm(people):
    encoder = build_untrained_network("conan").encoder.patients
    bidirectional_lstm = torch.nn.LSTM(16, 8, batch_first=True, bidirectional=True)
    backward_parameters = {
        f"{name}_reverse": value for name, value in encoder.backward_lstm.named_parameters()
    }
    bidirectional_lstm.load_state_dict(encoder.forward_lstm.state_dict() | backward_parameters)
    [timelines] = batches.Batch(build_histories(people[1:2]), CPU).timelines
    visits = torch.randn(1, 30, 16)
    states = bidirectional_lstm(visits)[0]
    expected = (encoder.attention(states).softmax(1) * states).sum(1)
    torch.testing.assert_close(encoder(visits, timelines)[0], expected)


@pytest.mark.parametrize(
    ("case", "control"),
    [([[1, 2], [3, 4]], [[1, 3], [2, 4]]), ([[1], [2]], [[2], [1]])],
    ids=["in one visit", "in order"],
)
def test_conan_learns_patterns_that_code_counts_cannot_represent(case, control):
    rng, labels = np.random.default_rng(0), np.arange(1000) % 4 == 0
    sample_noise_visits = partial(rng.integers, 5, TOKEN_COUNT, (2, 3))
    all_histories = build_histories(
        [
            [*sample_noise_visits(), *(case if label else control), *sample_noise_visits()]
            for label in labels
        ]
    )
    examples = training.Examples(all_histories, labels)
    train_examples, validation_examples, test_examples = map(
        examples.take, np.split(np.arange(1000), [800, 900])
    )
    options = replace(SMALL_OPTIONS, epochs=6, batch_size=32, learning_rate=0.01, code_dropout=0)
    training.initialize_torch(0)
    network = Conan(TOKEN_COUNT, options)
    training.fit(
        network,
        train_examples,
        validation_examples,
        partial(compute_focal_loss, averaging="by-class"),
        options,
    )
    scores = training.predict_scores(network, test_examples.histories)
    assert roc_auc_score(test_examples.labels, scores) > 0.95


@pytest.mark.parametrize("name", TRAINERS)
def test_same_seed_gives_same_scores_and_another_seed_differs(name, small_split):
    train, options_class = TRAINERS[name]

    def train_and_predict(seed):
        options = options_class(**FAST_TRAINING_OPTIONS[name], seed=seed)
        model = train(small_split / "training", options)
        return training.infer(model, small_split / "evaluation", options)

    first_predictions = train_and_predict(1)
    assert first_predictions.equals(train_and_predict(1))
    assert not first_predictions.equals(train_and_predict(2))


@pytest.mark.parametrize("gan", ["complementary", "ordinary", "none"])
def test_stage_two_changes_the_detector_and_never_the_encoder(gan, small_split):
    model, real = algorithm.run_stage_one(small_split / "training", SMALL_OPTIONS)
    before = copy.deepcopy(model.network.state_dict())
    algorithm.run_stage_two(model.network, real, replace(SMALL_OPTIONS, gan=gan))
    after = model.network.state_dict()
    changed = {name.partition(".")[0] for name in before if not before[name].equal(after[name])}
    assert changed == (set() if gan == "none" else {"detector"})


def test_generator_crosses_the_decision_boundary_when_distance_weight_is_small():
    training.initialize_torch(0)
    labels = torch.arange(500) < 50
    real = augmentation.LabelledEmbeddings(
        torch.randn(500, 16) / 10 + labels[:, None] - 0.5, labels
    )
    positive_fractions = []
    for weights in ({}, {"adversarial_weight": 1, "distance_weight": 0.05}):
        options = replace(SMALL_OPTIONS, gan_steps=300, detector_rate=1e-3, **weights)
        detector = build_classifier_head(16)
        generated = augmentation.train_complementary_gan(detector, real, options)
        positive_fractions.append(
            augmentation.measure_displacement(detector, real, generated)["positive_after"]
        )
    assert positive_fractions == pytest.approx([0, 1], abs=0.05)


def test_entropy_term_lowers_detector_entropy_on_generated_rows():
    training.initialize_torch(0)
    real = augmentation.LabelledEmbeddings(torch.randn(500, 16), torch.arange(500) < 200)
    entropies = []
    for weight in (0, 5):
        training.initialize_torch(0)
        options = replace(SMALL_OPTIONS, gan_steps=100, detector_rate=1e-2, entropy_weight=weight)
        detector = build_classifier_head(16)
        generated = augmentation.train_complementary_gan(detector, real, options)
        entropies.append(augmentation.compute_entropy(detector(generated)).item())
    assert entropies[1] < entropies[0] / 2


def test_early_stopping_restores_the_best_epoch(people, monkeypatch):
    network, states = build_untrained_network("nnpu"), []

    def validate(*_):
        states.append(copy.deepcopy(network.state_dict()))
        return [0.6, 0.9, 0.7, 0.8, 0.99][len(states) - 1]

    monkeypatch.setattr(training, "roc_auc_score", validate)
    examples = training.Examples(build_histories(people), np.arange(8) < 4)
    options = replace(SMALL_OPTIONS, epochs=5, patience=2)
    training.fit(
        network, examples, examples, partial(compute_focal_loss, averaging="pooled"), options
    )
    assert len(states) == 4
    torch.testing.assert_close(network.state_dict(), states[1], rtol=0, atol=0)
    assert not states[1]["output.2.bias"].equal(states[3]["output.2.bias"])


def test_code_dropout_matches_pytorch_dropout():
    visits = build_untrained_network("conan").encoder.visits.double()
    tokens = torch.tensor(np.random.default_rng(0).integers(1, TOKEN_COUNT, (30, 3)))
    torch.manual_seed(1)
    codes = visits.dropout.train()(visits.embedding(tokens.flatten()))
    assert 0 < (codes == 0).all(1).sum() < len(codes)
    codes = codes.view(*tokens.shape, -1)
    for layer in visits.layers.train():
        codes = layer(codes)
    torch.manual_seed(1)
    torch.testing.assert_close(visits.train()([tokens]), codes.mean(1))


def test_positive_share_undersamples_training_but_not_validation(small_split):
    (_, *unsampled), (_, *sampled) = (
        training.load_examples(
            small_split / "training", replace(SMALL_OPTIONS, positive_share=share)
        )
        for share in (0, 0.6)
    )
    assert unsampled[0].labels.mean() < 0.5
    assert sampled[0].labels.mean() == pytest.approx(0.6, abs=0.02)
    assert sampled[1].labels.tolist() == unsampled[1].labels.tolist()


def test_an_early_score_ignores_the_later_visits(tmp_path):
    options = replace(SMALL_OPTIONS, fewest_people=1, visit_share=0.5)
    cohort = CohortBuilder([True, False] * 10)
    for day, directory_name in enumerate(("first", "both")):
        for person in range(20):
            cohort.add_diagnosis(person, "", day=day, concept=1 + (person + day) % 3)
        cohort.write(tmp_path / directory_name)
    model = algorithm.train(tmp_path / "both", options)
    early_predictions = training.infer(model, tmp_path / "both", options)
    assert early_predictions.equals(training.infer(model, tmp_path / "first", SMALL_OPTIONS))
    assert not early_predictions.equals(training.infer(model, tmp_path / "both", SMALL_OPTIONS))


@pytest.mark.parametrize("name", TRAINERS)
def test_training_accepts_one_case_and_rejects_zero_cases(name, tmp_path):
    train, options_class = TRAINERS[name]
    options = options_class(**FAST_TRAINING_OPTIONS[name])
    one_case_directory = CohortBuilder([True] + [False] * 30).write(tmp_path / "one")
    predictions = training.infer(train(one_case_directory, options), one_case_directory, options)
    assert predictions["score"].is_between(0, 1).all()
    with pytest.raises(SystemExit, match="gives 0 and 30"):
        train(CohortBuilder([False] * 30).write(tmp_path / "none"), options)


def test_explain_writes_plots_and_an_attention_weight_for_each_visit(small_split, tmp_path):
    write_explanation(small_split, tmp_path, replace(SMALL_OPTIONS, most_visits=3))
    for name in ("embeddings.png", "attention.png"):
        assert (tmp_path / name).read_bytes().startswith(b"\x89PNG")
    visits_by_patient = pl.read_csv(tmp_path / "attention.csv").partition_by("person_id")
    assert len(visits_by_patient) == EXPLAINED_PATIENT_COUNT
    cohort = omop.read_cohort(small_split / "evaluation", with_visits=True)
    recorded = cohort.records.group_by("row", "visit").agg(pl.col("date").min().cast(pl.String))
    recorded = recorded.join(cohort.people, on="row")
    for visits in visits_by_patient:
        assert visits["attention"].sum() == approximate(1)
        assert visits["records"][0] == "Age and sex"
        dates = recorded.filter(person_id=visits["person_id"][0])["date"].sort()
        assert visits["date"][1:].to_list() == dates[-3:].to_list()
