"""WebRTC. aiortc provides ICE, DTLS and the data channel; audio uses `rig.wire.rtp`."""
