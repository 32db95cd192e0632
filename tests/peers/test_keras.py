"""Files that Keras wrote give Keras's results, or are refused by name."""

import os
import re

os.environ["KERAS_BACKEND"] = "torch"

import h5py
import keras
import numpy as np
import pytest
from keras.src.applications.densenet import DenseNet, preprocess_input
from keras.src.legacy.saving.legacy_h5_format import save_weights_to_hdf5_group

from densenet_cli import load_model
from tests.support import create_normal_array

INPUT = create_normal_array(2, 64, 64, 3)
WHOLE_MODEL_FILES = ["model.h5", "model.keras"]
WEIGHT_FILES = ["model.weights.h5", "keras2.h5"]
VARIABLE_RANGES = {"gamma": (-0.5, 1.5), "moving_variance": (0.5, 1.5)}


def randomize_variables(model):
    """Give every variable but the kernels a value that affects the result, as training would."""
    random = np.random.RandomState(0)
    for variable in model.weights:
        if variable.name != "kernel":
            low, high = VARIABLE_RANGES.get(variable.name, (-0.3, 0.3))
            variable.assign(random.uniform(low, high, variable.shape))
    return model


def save_keras_model(model, file_name):
    if file_name == "keras2.h5":
        with h5py.File(file_name, "w") as file:
            save_weights_to_hdf5_group(file, model)
    elif file_name in WEIGHT_FILES:
        model.save_weights(file_name)
    else:
        model.save(file_name)


def check_probabilities(file_name, model):
    expected = model.predict(INPUT, verbose=0)
    loaded_model = load_model(file_name)
    activation = keras.activations.get(loaded_model.preprocessing.activation)
    actual = keras.ops.convert_to_numpy(activation(loaded_model(INPUT)))
    assert np.abs(actual - expected).max() < 1e-4 * expected.max()


def create_base(pooling="avg"):
    return DenseNet([1, 2, 1, 1], False, None, input_shape=INPUT.shape[1:], pooling=pooling)


def create_nested_model(preprocess=None, clone_layer=None, pooling="avg"):
    """Return a classifier around a base, whose layers `clone_layer` may replace."""
    base = create_base(pooling)
    if clone_layer:
        base = keras.models.clone_model(base, clone_function=clone_layer)
    image = keras.Input(INPUT.shape[1:])
    features = base(preprocess(image) if preprocess else image)
    return randomize_variables(keras.Model(image, keras.layers.Dense(3, "softmax")(features)))


def create_layer_editor(name_pattern, **settings):
    """Return a clone function that changes `settings` in the layers whose names match."""

    def clone_layer(layer):
        changes = settings if re.fullmatch(name_pattern, layer.name) else {}
        return type(layer).from_config(layer.get_config() | changes)

    return clone_layer


def remove_last_relu(layer):
    if layer.name == "relu":
        return keras.layers.Identity()
    return type(layer).from_config(layer.get_config())


@pytest.fixture(scope="module")
def densenet121():
    keras.utils.set_random_seed(0)
    model = keras.applications.DenseNet121(weights=None, input_shape=INPUT.shape[1:], classes=7)
    return randomize_variables(model)


@pytest.mark.parametrize("file_name", WHOLE_MODEL_FILES + WEIGHT_FILES)
def test_densenet121_opens_from_each_container(densenet, densenet121, file_name):
    save_keras_model(densenet121, file_name)
    check_probabilities(file_name, densenet121)


@pytest.mark.parametrize("file_name", WHOLE_MODEL_FILES)
def test_a_new_classifier_on_a_nested_base_opens_after_training(densenet, file_name):
    head = [keras.layers.Dropout(0.2), keras.layers.Dense(3, activation="sigmoid")]
    model = keras.Sequential([keras.Input(INPUT.shape[1:]), create_base(), *head])
    randomize_variables(model).compile("adam", "binary_crossentropy", metrics=["accuracy"])
    model.fit(INPUT, np.eye(3)[:2], verbose=0)
    model.save(file_name)
    check_probabilities(file_name, model)


@pytest.mark.parametrize("head", ["none", "pooling", "nested MLP", "flat MLP"])
def test_a_model_without_a_linear_classifier_gives_embeddings(densenet, head):
    base = randomize_variables(create_base(pooling=None))
    expected = base.predict(INPUT, verbose=0).mean(axis=(1, 2))
    x = base(base.input) if head == "nested MLP" else base.output
    if head != "none":
        x = keras.layers.GlobalAveragePooling2D()(x)
    if "MLP" in head:
        x = keras.layers.BatchNormalization()(keras.layers.Dense(8, "relu")(x))
        x = keras.layers.Dense(2, "softmax")(x)
    for file_name in WHOLE_MODEL_FILES + WEIGHT_FILES:
        save_keras_model(keras.Model(base.input, x), file_name)
        actual = load_model(file_name).embed(INPUT)
        np.testing.assert_allclose(actual, expected, atol=1e-4, err_msg=file_name)
        assert "still serves" in densenet.error(f"convert {file_name} -o out.onnx")


def test_another_architecture_is_refused(densenet):
    keras.Sequential([keras.Input([4]), keras.layers.Dense(2)]).save("model.keras")
    assert "no DenseNet" in densenet.error("summary model.keras")


@pytest.mark.parametrize("file_name", WHOLE_MODEL_FILES)
def test_eps_and_the_image_size_are_applied_and_augmentation_is_ignored(densenet, file_name):
    model = create_nested_model(keras.layers.RandomFlip(), create_layer_editor(".*bn", epsilon=0.1))
    model.save(file_name)
    check_probabilities(file_name, model)
    preprocessing = load_model(file_name).preprocessing
    assert (preprocessing.size, preprocessing.resize) == ((64, 64), 64)


@pytest.mark.parametrize("has_classifier", [True, False])
def test_the_architecture_without_the_last_relu_is_refused(densenet, has_classifier):
    base = create_base()
    x = keras.layers.GlobalAveragePooling2D(name="avg_pool")(base.get_layer("bn").output)
    if has_classifier:
        x = keras.layers.Dense(3, "softmax", name="fc1000")(x)
    for file_name in WHOLE_MODEL_FILES + WEIGHT_FILES:
        save_keras_model(keras.Model(base.input, x), file_name)
        message = densenet.error("summary", file_name)
        assert re.search("no ReLU|at that position|has 14 activation layers", message)


def test_a_layer_that_concatenates_its_activated_input_is_refused(densenet):
    def apply_norm_relu(x):
        return keras.layers.ReLU()(keras.layers.BatchNormalization()(x))

    image = keras.Input(INPUT.shape[1:])
    x = keras.layers.Conv2D(4, 3, padding="same", use_bias=False)(image)
    activated = apply_norm_relu(apply_norm_relu(x))
    x = apply_norm_relu(keras.layers.Conv2D(8, 1, use_bias=False)(activated))
    x = keras.layers.Conv2D(2, 3, padding="same", use_bias=False)(x)
    x = apply_norm_relu(keras.layers.Concatenate(name="join")([activated, x]))
    x = keras.layers.Dense(3)(keras.layers.GlobalAveragePooling2D()(x))
    keras.Model(image, x).save("model.keras")
    assert "join reads re_lu" in densenet.error("summary model.keras")


@pytest.mark.parametrize(
    ("options", "message", "is_evident_from_weights"),
    [
        ({"pooling": "max"}, "(?i)global_?max", True),
        ({"clone_layer": remove_last_relu}, "no ReLU|at that position|14 activation", True),
        ({"preprocess": keras.layers.Resizing(64, 64)}, "(?i)resizing", True),
        ({"preprocess": keras.layers.UpSampling2D(1)}, "(?i)up_?sampling", True),
        ({"preprocess": preprocess_input}, "TrueDivide", False),
        ({"clone_layer": create_layer_editor("relu", activation="gelu")}, "gelu", False),
        (
            {"clone_layer": create_layer_editor("conv1_conv", strides=1)},
            "conv1_conv.* stride",
            False,
        ),
        (
            {"clone_layer": create_layer_editor("conv2_block1_2_conv", activation="relu")},
            "at that position",
            False,
        ),
    ],
)
def test_an_unsupported_layer_or_setting_is_refused_by_name(
    densenet, options, message, is_evident_from_weights
):
    model = create_nested_model(**options)
    file_names = list(WHOLE_MODEL_FILES)
    if is_evident_from_weights:
        file_names.append("model.weights.h5")
    for file_name in file_names:
        save_keras_model(model, file_name)
        assert re.search(message, densenet.error("summary", file_name))
