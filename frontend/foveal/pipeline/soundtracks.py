"""Give a model that can hear the sound of each video file, as an item that follows the video."""

from collections.abc import Sequence

from foveal.media.content import Clip, MediaFile
from foveal.media.item import MediaPart, blamed_on
from foveal.media.processor import MediaProcessor
from foveal.pipeline.planning import Identified

_LEAST_SECONDS = 0.02  # a shorter track gives no token


async def with_soundtracks(
    media: Sequence[Identified], processor: MediaProcessor, tenant: bytes
) -> list[Identified]:
    """Add the sound of each video that has some, and is to be heard."""
    heard = []
    for part, content, header in media:
        heard.append(Identified(part, content, header))
        if part.sound_options is not None and isinstance(content, MediaFile):
            with blamed_on(part.param):
                sound = await processor.soundtrack(
                    content, tenant, part.time_range.start if part.time_range else 0
                )
            sound = part.time_range.of_sound(sound) if part.time_range else sound
            if sound.seconds >= _LEAST_SECONDS:
                track = MediaPart("audio", content, part.param, part.sound_options, is_soundtrack=True)
                heard.append(Identified(track, content, sound))
    return heard


def unheard(media: Sequence[Identified]) -> list[str]:
    """Warn of each video that has sound, for a model that cannot hear."""
    parts = (part for part, _, header in media if isinstance(header, Clip) and header.has_sound)
    return [f"{part.param} has sound, which this model does not hear" for part in parts]
