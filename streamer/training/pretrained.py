"""Downloads pretrained weights from the Hugging Face Hub, which caches them."""

from huggingface_hub import hf_hub_download

from streamer.errors import InputError


def download_weights(model_name: str, offline_advice: str) -> str:
    """Return the path of the safetensors file. `offline_advice` ends the error message if the download fails."""
    try:
        return hf_hub_download(model_name, "model.safetensors")
    except OSError as error:
        reason = str(error).partition("\n")[0]
        raise InputError(f"cannot download {model_name} ({reason}); {offline_advice}") from None
