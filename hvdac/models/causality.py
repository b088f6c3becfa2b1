"""Which codecs can be run a frame at a time."""

from hvdac.models.conv.codecs import ConvCodec
from hvdac.models.interfaces import Codec
from hvdac.models.spectral.source_filter import SourceFilterCodec
from hvdac.torchkit.layers import NormedConv


def can_stream(codec: Codec) -> bool:
    """Tells whether all of a codec's layers are causal ones of hvdac's, whose state it knows."""
    if not isinstance(codec, ConvCodec):
        return isinstance(codec, SourceFilterCodec) and codec.is_unmodified()
    layers = (one for one in codec.modules() if isinstance(one, NormedConv))
    is_causal = all(one.causal or not one.padding[0] for one in layers)
    return codec.architecture.causal and is_causal and codec.is_unmodified()
