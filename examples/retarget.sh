#!/usr/bin/env bash
# One artifact, sharded for eight devices and then moved to four. It writes to the current folder.
set -euo pipefail
examples=$(dirname "$0")

python "$examples/transformer.py" step.jaxexport
tenzr shard step.jaxexport --plan "$examples/megatron.toml" -o eight.jaxexport
tenzr plan eight.jaxexport -o plan.toml
tenzr shard eight.jaxexport --plan plan.toml --mesh data=2,model=2 -o four.jaxexport
tenzr check step.jaxexport --against four.jaxexport
