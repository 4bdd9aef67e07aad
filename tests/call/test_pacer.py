from rig.call.pacer import Pacer


class RecordingSession:
    def __init__(self, clock):
        self.clock, self.frames = clock, []

    def send_frame(self, lag_ms):
        self.frames.append((self.clock[0], lag_ms))

    def advance(self): ...


def run_ticks(times_ms):
    clock = [1000]
    pacer, session = Pacer(lambda: clock[0], lambda delay_ms: None), RecordingSession(clock)
    assert pacer.add_session(session) == 1000
    for clock[0] in times_ms:
        pacer.tick()
    return session.frames


def test_frame_is_sent_at_its_last_sample():
    assert run_ticks(range(1000, 1062, 2)) == [(1020, 0), (1040, 0), (1060, 0)]


def test_lag_is_recorded_and_does_not_accumulate():
    frames = run_ticks([*range(1000, 1020, 2), *range(1050, 1102, 2)])
    assert [at_ms for at_ms, _ in frames] == [1050, 1050, 1060, 1080, 1100]
    assert (frames[0][1], frames[-1][1]) == (30, 0)


def test_stall_between_frames_is_recorded():
    assert run_ticks([1000, 1002, 1014, 1016, 1018, 1020]) == [(1020, 10)]
