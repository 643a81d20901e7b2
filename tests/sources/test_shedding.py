import random
from itertools import pairwise
from types import SimpleNamespace

import av
import pytest

from streamer.sources.decoder import DecodedFrame, Decoder
from streamer.sources.decoder_options import DecoderOptions
from streamer.sources.receiver import ReceivedPacket
from streamer.sources.shedding import LoadShedder, PacketAction
from streamer.sources.stream import decode_or_skip_packet
from streamer.sources.video_buffer import extract_upright_luma
from tests.sources.samples import X264_OPTIONS, X265_OPTIONS, encode_test_video, read_frames

ENCODER_OPTIONS = {
    "h264": f"{X264_OPTIONS} -bf 0",
    "h264-b-frames": f"{X264_OPTIONS} -b_strategy 0",
    "h264-open-gop": f"{X264_OPTIONS} -b_strategy 0 -x264-params open-gop=1",
    "hevc-open-gop": X265_OPTIONS,
}


def simulate_stream(decode_s, analyse_s, *, gop_length=30, duration_s=30, overload_end_s=1e9):
    """Play a 30 fps stream to one consumer, and return the index and the lag of each analysed frame."""
    shedder, now_s, analysed = LoadShedder(), 0, []
    for index in range(30 * duration_s):
        now_s, cost_factor = max(now_s, index / 30), 1 if index / 30 < overload_end_s else 0.01
        action = shedder.select_action(
            index / 30,
            now_s - index / 30,
            is_keyframe=index % gop_length == 0,
            is_keyframe_queued=(index // gop_length + 1) * gop_length / 30 <= now_s,
        )
        if action is not PacketAction.SKIP:
            now_s += cost_factor * decode_s
            precedes_gap = action is PacketAction.DECODE_AND_DRAIN
            if (
                shedder.add_frame(is_intra=index % gop_length == 0, precedes_gap=precedes_gap)
                or not shedder.is_shedding
            ):
                analysed.append((index, now_s - index / 30))
                now_s += cost_factor * analyse_s
    return analysed


def test_stream_within_capacity_loses_no_frame():
    assert [index for index, _ in simulate_stream(0.01, 0.02)] == list(range(900))


@pytest.mark.parametrize(("gop_length", "min_fps"), [(1, 5), (15, 5), (30, 5), (60, 4)])
def test_overloaded_stream_keeps_a_minimum_frame_rate_and_recovers(gop_length, min_fps):
    # These are the costs of 1080p on an eighth of two cores, so decoding alone exceeds the capacity.
    analysed = simulate_stream(0.036, 0.09, gop_length=gop_length, overload_end_s=24)
    indices = [index for index, _ in analysed]
    assert sum(240 <= index < 720 for index in indices) >= min_fps * 16
    assert max(lag_s for _, lag_s in analysed) < 1.1
    assert max(after - before for before, after in pairwise(indices) if before >= 240) <= 33
    assert indices[-60:] == list(range(840, 900))


def test_stream_below_the_minimum_frame_rate_does_not_delay_its_keyframes():
    lags_s = [lag_s for index, lag_s in simulate_stream(0.05, 0.3) if index >= 240 and index % 30 == 0]
    assert len(lags_s) == 22
    assert sum(lags_s) / len(lags_s) < 0.35  # That is the cost of one frame.


def test_long_gop_loses_at_most_a_second_if_decoding_alone_keeps_up():
    indices = [index for index, _ in simulate_stream(0.02, 0.09, gop_length=300)]
    assert max(after - before for before, after in pairwise(indices)) <= 30


def test_extreme_overload_leaves_the_keyframes():
    assert [index for index, _ in simulate_stream(0.4, 0.65)][-5:] == pytest.approx(range(750, 900, 30), abs=30)


@pytest.mark.parametrize("cpu_count", [1, 4])
@pytest.mark.parametrize("encoding", ENCODER_OPTIONS)
def test_frames_around_skipped_packets_are_intact_and_keep_their_indices(tmp_path, encoding, cpu_count):
    path = encode_test_video(tmp_path / "clip.ts", ENCODER_OPTIONS[encoding], frame_count=120)
    expected_frames = [frame.buffer.read_luma().tobytes() for frame in read_frames(path)]
    for seed in range(4):
        rng, items, action = random.Random(seed), [], PacketAction.DECODE
        with av.open(str(path)) as container:
            decoder = Decoder(container, "clip", DecoderOptions(cpu_count=cpu_count))
            for packet in filter(lambda packet: packet.size, container.demux(decoder.stream)):
                if action in (PacketAction.DECODE_AND_DRAIN, PacketAction.SKIP) and not packet.is_keyframe:
                    action = PacketAction.SKIP
                else:
                    action = rng.choices(list(PacketAction), (4, 8, 1, seed and packet.is_keyframe))[0]
                shedder = SimpleNamespace(select_action=lambda *_, action=action, **__: action)
                received = ReceivedPacket(packet, 0, True, packet.is_keyframe)
                items += decode_or_skip_packet(received, decoder, shedder)[0]
            items += decoder.drain_frames()
        assert all(isinstance(item, DecodedFrame) and not item.damaged for item in items)
        index = -1
        for item in items:
            index += 1 + item.skipped_count
            assert extract_upright_luma(item.video_frame).tobytes() == expected_frames[index]
        assert index + 1 + decoder.skipped_frames.pending_count == 120 > len(items)
