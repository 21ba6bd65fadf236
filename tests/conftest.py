from fork_server import fork_supervisors

fork_supervisors()
