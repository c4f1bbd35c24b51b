agent_name: sums
container:
  workdir: /workspace
  runner_entrypoint:
    source: ./runner.py
    target: /tmp/sums-runner.py
    command: python3 /tmp/sums-runner.py
  extra_args:
    - --add-host=host.docker.internal:host-gateway
  idle_command: tail -f /dev/null
