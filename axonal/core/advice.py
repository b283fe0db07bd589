"""What users of Keras and PyTorch type first, and the Axonal way to do it."""

_TRAIN = "train.Trainer(model, loss, optimizer, metrics).fit(dataset, epochs)"
_CHAIN = 'nn.Model(nn.Input("x", (None, 4)) >> nn.Dense(8) >> nn.ReLU())'
_LAST_NODE = f"A model takes its last node, and finds the inputs itself: {_CHAIN}."
_DATASET = "data.from_arrays(x, y).batch(32)"
_RATE = "Give the rate to the optimizer: train.Trainer(model, loss, optax.adam(1e-3))."
_ACTIVATION = "An activation is a layer of its own: nn.Dense(64) >> nn.ReLU()."
_INFERRED = "The size of the input is inferred: nn.Dense(units), nn.Conv(filters, kernel_size)."

# By owner, then by the names, in lower case, that it does not have.
ATTRIBUTES = {
    "Model": {
        "fit compile train": f"A model is only a graph. Train it with {_TRAIN}.",
        "evaluate": "Use trainer.evaluate(weights, dataset).",
        "predict_proba predict_classes": "model.predict(weights, x) gives logits. Take their "
        "softmax, or their argmax(-1).",
        "eval": "model.predict(weights, x) always runs in inference mode.",
        "save save_weights": "Use nn.save(path, model, weights), and nn.load(path).",
        "load load_weights load_state_dict": "Use nn.load, or nn.import_weights.",
        "weights get_weights parameters state_dict": "Use run.weights, or model.init().",
        "add": f"Join layers with >>, as in {_CHAIN}.",
        "layers count_params": "See model.summary().rows and model.summary().total_params.",
        "to cuda cpu": "Pass device= to train.Trainer or to model.predict.",
    },
    "Trainer": {
        "compile": "A Trainer compiles by itself, in fit.",
        "predict": "Use model.predict(run.weights, x).",
        "train": "Use trainer.fit(dataset, epochs).",
        "save": "Use nn.save(path, model, run.weights), or fit(..., resume=directory).",
    },
    "Forecaster": {
        "predict": "Use forecaster.forecast().",
        "save export plot": "forecaster.predictor has save, export and plot.",
    },
    "Dataset": {
        "take skip": "Use dataset.split(fraction), or next(iter(dataset)) for one batch.",
        "repeat": "Pass epochs= to fit.",
    },
    "History": {"history": 'A history is the mapping itself: run.history["loss"].'},
    "axonal.nn": {
        "sequential": f"Join layers with >>, as in {_CHAIN}, or group them in nn.Block.",
        "linear": "Use nn.Dense(units). The size of its input is inferred.",
        "conv1d conv2d conv3d": "Use nn.Conv(filters, kernel_size), with the channels last.",
        "conv2dtranspose convtranspose2d": "Use nn.ConvTranspose(filters, kernel_size).",
        "maxpool1d maxpool2d maxpooling1d maxpooling2d": "Use nn.MaxPool, for any number of axes.",
        "avgpool1d avgpool2d averagepooling1d averagepooling2d": "Use nn.AveragePool.",
        "globalaveragepooling1d globalaveragepooling2d": "Use nn.GlobalAveragePool.",
        "batchnorm1d batchnorm2d batchnormalization": "Use nn.BatchNorm, for any number of axes.",
        "layernormalization": "Use nn.LayerNorm.",
        "normalization": "Use nn.Standardize.",
        "activation": "Each activation is a layer, such as nn.ReLU().",
        "module": "Join layers with >>, or subclass nn.Layer or nn.Composite.",
        "crossentropyloss mseloss bcewithlogitsloss": "Give train.Trainer a loss such as 'mse'.",
    },
    "axonal.train": {
        "adam adamw sgd rmsprop": "Optimizers are Optax's, such as optax.adam(1e-3), or names.",
        "callback": "Subclass train.Handler, or use train.on.",
        "modelcheckpoint": "Use train.Checkpoint(directory), or fit(..., resume=directory).",
        "reducelronplateau": "Use train.ReduceOnPlateau.",
        "gradscaler": "The policy 'mixed_float16' scales the loss by itself.",
        "csvlogger": "Use train.CSVLog.",
    },
    "axonal.data": {
        "dataloader tensordataset from_tensor_slices": f"Use {_DATASET}.",
        "from_csv read_csv from_dataframe": "Use data.from_table(source, features, target).",
    },
}

# Keywords that nothing takes, or that only another call takes.
KEYWORDS = {
    "activation": _ACTIVATION,
    "input_shape input_dim input_size": 'Start the chain with nn.Input("x", (None, ...)).',
    "in_features out_features in_channels out_channels": _INFERRED,
    "kernel_regularizer": "Pass penalties=[train.Penalty(l2=...)] to train.Trainer.",
    "batch_size x y": f"Make a batched dataset first: {_DATASET}.",
    "shuffle": "Shuffle the dataset: dataset.shuffle(seed).batch(32).",
    "sample_weight": "Weights go in the dataset: data.from_arrays(x, y, weight).",
    "validation_data": f"Pass validation={_DATASET}.",
    "validation_split": "Split first, with training, validation = dataset.split(0.8).",
    "callbacks": "Pass handlers=[...], such as train.EarlyStopping().",
    "verbose": "fit takes progress=False, and nothing else prints.",
    "learning_rate lr": _RATE,
    "class_weight": "Pass class_weight= to train.Trainer.",
    "epochs": "Pass epochs= to fit.",
    "initial_epoch": "Go on from state=run.state, or from resume=directory.",
    "steps_per_epoch": "An epoch is one pass over the dataset. For fewer steps, split it first.",
    "steps max_steps": "Pass handlers=[train.StepLimit(steps)] to fit, with enough epochs.",
    "weight_decay": "Give it to the optimizer: optax.adamw(1e-3, weight_decay=0.01).",
    "min_lr": "Pass min_scale=, which is a factor: min_lr divided by the optimizer's rate.",
    "inputs": _LAST_NODE,
    "restore_best_weights": "Pass restore_best=.",
}

# How to make the calls whose arguments differ from those of their namesakes.
CALLS = {
    "Input": 'An input has a name, and a shape with the batch axis: nn.Input("x", (None, 4)).',
    "Model": _LAST_NODE,
    "Model.predict": "A model holds no weights, so pass them: model.predict(run.weights, x).",
    "Model.apply": "A model holds no weights, so pass them: model.apply(weights, x).",
    "Model.forward": "A model holds no weights, so pass them: model.forward(weights, x).",
    "save": "A model holds no weights, so pass them too: nn.save(path, model, run.weights).",
    "Trainer": f"Write {_TRAIN}.",
    "Trainer.fit": f"Write trainer.fit({_DATASET}, epochs, validation=...).",
    "Trainer.evaluate": f"Write trainer.evaluate(run.weights, {_DATASET}).",
    "Batch": "A batch has three parts. Write `for x, y, weight in dataset`, or use batch.x.",
}

# By a layer's op and option, what other frameworks take in that position.
POSITIONS = {("dense", "use_bias"): f"{_ACTIVATION}\n{_INFERRED}"}

# Other frameworks' names for losses and metrics, in lower case and without underscores.
NAMES = {
    "cross_entropy": "sparsecategoricalcrossentropy categoricalcrossentropy crossentropyloss ce",
    "binary_cross_entropy": "binarycrossentropy bce bceloss bcewithlogitsloss logloss",
    "mse": "meansquarederror mseloss l2",
    "mae": "meanabsoluteerror l1loss l1",
    "rmse": "rootmeansquarederror",
    "huber": "smoothl1loss",
    "accuracy": "acc binaryaccuracy categoricalaccuracy sparsecategoricalaccuracy",
    "roc_auc": "auc auroc",
    "pr_auc": "averageprecision auprc",
    "f1": "f1score",
    "r2": "r2score",
    "ids": "inputids tokens",
    "mask": "attentionmask",
    "types": "tokentypeids",
    "iou": "jaccard jaccardindex meaniou miou",
}


def look_up(table: dict[str, str], name: str) -> str | None:
    """The entry of a table whose key lists a name."""
    return next((text for names, text in table.items() if name.lower() in names.split()), None)
