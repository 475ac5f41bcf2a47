"""HTTP/2 connections whose streams can be joined in pairs, with flow control from end to end.

Libraries parse the frames and keep the tables. The state of a stream is kept here, because h2's
`H2Connection` on both sides of a call takes several times the CPU of all else that the call needs.
"""
