"""What the suite holds. A case is SOURCE/ARCHITECTURE."""

CATALOGUE = {
    "torchscript": "bert distilbert roberta mpnet deberta-v2 t5 resnet convnext mobilenet_v2 swin segformer"
    " wav2vec2 lstm",
    "dynamo": "modernbert albert llama gemma2 mixtral qwen3_moe gpt_oss vit dinov2 clip whisper unet",
    "fixed-torchscript": "bert gpt2 llama t5 swin whisper",
    "fixed-dynamo": "roberta t5 bloom mixtral clip unet",
    "optimum": "electra xlm-roberta gpt2 gpt_neox qwen2 bloom bart marian",
    "genai": "llama qwen3 phi3 gemma2",
    "optimiser": "bert gpt2 vit unet vae mobilenet_v2",
    "classical": "logistic random_forest gradient_boosting svc mlp knn naive_bayes kmeans xgboost lightgbm",
}
CASES = [f"{source}/{name}" for source, names in CATALOGUE.items() for name in names.split()]
