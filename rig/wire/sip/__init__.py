"""SIP. aiosipua parses messages; transactions, dialogs and RTP are implemented here.

`Session`, its subclasses and the layers below them are sans-I/O: they take a clock and a send function.
`sockets`, `SipConnection`, `InboundCallListener` and the coroutines in `outbound` do the I/O.
"""
