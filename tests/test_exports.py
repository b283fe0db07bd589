"""The exports are a promise: adding or removing one must be a decision."""

import importlib

import pytest

EXPORTS = {
    "axonal": """
        AxonalError AxonalWarning CheckpointError ConfigError DataError DeviceError DivergenceError
        Forecaster PrecisionError Predictor ShapeError compilation_cache features
    """,
    "axonal.nn": """
        AdaptiveAveragePool AdaptiveLpPool AdaptiveMaxPool Add AlphaDropout ArgMax Attention
        AveragePool BatchNorm Bias Bidirectional Bilinear Block BlurPool CELU Composite Concatenate
        Constant Conv ConvLSTM ConvTranspose Dense DepthwiseConv Divide Dropout ELU Embedding Exp
        FeatureAlphaDropout Flatten FlaxLayer GELU GRU Gather GaussianSample GlobalAveragePool
        GlobalLpPool GlobalMaxPool GroupNorm HardSiLU HardSigmoid HardTanh Input InstanceNorm LSTM
        Lambda Layer LayerNorm LeakyReLU LearnedPositions LogSigmoid LogSoftmax LogSumExp LpPool Max
        MaxPool Mean Min Mish Model MultiHeadAttention Multiply Node PReLU Pad Parameter Plan
        Pointwise Precision Product RMSNorm ReLU ReLU6 Reshape Residual Resize RotaryPositions SELU
        Scatter Scope Select SeparableConv SiLU Sigmoid SimpleRNN Slice Softmax Softplus Softsign
        SpatialDropout Split Standardize Subtract Sum Summary Tanh TiedProjection TransformerBlock
        Transpose Unstandardize Variance Weights Where check_backends compare_precision export
        import_weights load load_weights quantize read_metadata register save save_weights
        StochasticDepth StopGradient add_lora generate merge_lora pretrained
        EmbeddingBag NumberEmbedding PoolCategories StandardizeWindow UnstandardizeWindow
        RelativePositionBias Scale save_pretrained
    """,
    "axonal.train": """
        Accuracy Audit AverageWeights BinaryCrossEntropy BinaryFocal CSVLog CTC CategoricalHinge
        Checkpoint ConfusionMatrix Cosine CrossEntropy CustomTrainer EarlyStopping Event F1 Focal
        Handler Hinge History Huber JSONLog KLDivergence LivePlot LogCosh Loss MAE MSE MarginRanking
        Metric Moments Penalty Perplexity Poisson PrAuc Precision Quantile R2 RMSE RateSweep Recall
        ReduceOnPlateau RocAuc Run SoftMargin Specificity TensorBoard TimeLimit TopKAccuracy
        TrainState Trainer Validate checkpoint_weights find_learning_rate interrupted_run on
        Coverage Width row_wise tune Study interrupted_study search
        BinaryDiceLoss Dice DiceLoss IoU JointLoss MASE StepLimit by_layer
    """,
    "axonal.sklearn": """
        Classifier Regressor
    """,
    "axonal.data": """
        Batch Dataset Encoding from_arrays from_generator from_sequences from_table random_crop
        random_flip read_array read_table windows
        color_jitter cutmix from_images mixup random_erasing random_resized_crop
        from_chats from_texts
    """,
}


@pytest.mark.parametrize("package", EXPORTS)
def test_exports_are_the_promised_ones(package):
    module = importlib.import_module(package)
    assert sorted(module.__all__) == sorted(EXPORTS[package].split())
    assert [name for name in module.__all__ if not hasattr(module, name)] == []
