agent_name: geo3k

container:
  runner_entrypoint:
    command: python3 -m treadle.envs.geo3k.runner
  # For SAfactory's own launcher. treadle needs neither.
  extra_args: ["--add-host=host.docker.internal:host-gateway"]
  idle_command: tail -f /dev/null
