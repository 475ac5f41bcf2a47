"""Commands and ports inside running jobs, relayed over WebSockets."""
