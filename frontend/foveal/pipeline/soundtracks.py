"""Give a model that can hear the sound of each video file, as an item that follows the video."""

from collections.abc import Sequence

from foveal.media.content import Content, Header, MediaFile
from foveal.media.item import MediaPart, blamed_on
from foveal.media.processor import MediaProcessor

_LEAST_SECONDS = 0.02  # a shorter track gives no token

Identified = tuple[MediaPart, Content, Header]


async def with_soundtracks(
    media: Sequence[Identified], processor: MediaProcessor, tenant: bytes
) -> list[Identified]:
    """Add the sound of each video that has some, and is to be heard."""
    heard = []
    for part, content, header in media:
        heard.append((part, content, header))
        if part.sound_options is not None and isinstance(content, MediaFile):
            with blamed_on(part.param):
                sound = await processor.soundtrack(content, tenant)
            if sound.seconds >= _LEAST_SECONDS:
                track = MediaPart("audio", content, part.param, part.sound_options, is_soundtrack=True)
                heard.append((track, content, sound))
    return heard
