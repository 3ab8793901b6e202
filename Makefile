# Every target installs what it needs. `make help` lists them.
PYTHON ?= python3
TORCH ?= torch==2.13.0
BIN := .venv/bin
# Pairs of Python and torch beside that of .venv, from the oldest to the newest. 2.8 is the first with another TCPStore.
VERSIONS := 3.11-2.7.0 3.12-2.8.0 3.15-2.16.0

.PHONY: help install demo test test-quick test-frameworks test-megatron-lm test-composer test-tensorflow test-versions test-further test-slurm test-s3fs test-kubernetes test-gpu soak lint bench docs
help:  ## list the targets
	@sed -n 's/^\([a-z-]*\):.*## /\1\t/p' Makefile | expand -t 18

# Where Python may not write bytecode, each process of an editable install would compile the package again.
install: .venv/installed  ## make .venv, with slurmflash and the development tools
	@$(BIN)/python -m compileall -q slurmflash

.venv/installed: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet '$(TORCH)'
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@

# DeepSpeed's setup imports torch, so it is built against the one that is here, and without its CUDA operators.
.venv/frameworks: .venv/installed tests/frameworks.txt tests/frameworks-nodeps.txt
	$(BIN)/python -m pip install --quiet '$(TORCH)' --requirement tests/frameworks.txt
	DS_ACCELERATOR=cpu DS_BUILD_OPS=0 $(BIN)/python -m pip install --quiet --no-deps --no-build-isolation \
		--requirement tests/frameworks-nodeps.txt
	touch $@

demo: install  ## train on two local nodes, kill a worker, and show the resume
	$(BIN)/python examples/demo.py

test: install .venv/frameworks  ## the tests of CI; as root, also those on a real Slurm and NFS
	tests/testbed/setup
	tests/testbed/versions $(firstword $(VERSIONS))
	$(BIN)/python -m pytest $(ARGS)

CORE := tests/agent tests/rendezvous tests/store tests/snapshot/test_simulation.py tests/ckpt/test_checkpointer.py

test-quick: install  ## the core's tests that need no cluster or server, in about a minute
	$(BIN)/python -m pytest -m 'not slow and not cluster' $(CORE) $(ARGS)

test-frameworks: .venv/frameworks  ## the frameworks' further cases, which take too long for CI
	tests/testbed/setup
	$(BIN)/python -m pytest --frameworks $(ARGS)

# megatron.training needs Python 3.12, for which conda-forge has torch without CUDA.
.tools/megatron-lm/installed: pyproject.toml
	test -x $(@D)/bin/python || micromamba create -y -q -p $(abspath $(@D)) -c conda-forge python=3.12 pytorch-cpu=2.13 pip
	$(@D)/bin/python -m pip install --quiet . megatron-core==0.21.0 triton einops pytest pytest-timeout hypothesis paramiko
	touch $@

test-megatron-lm: install .tools/megatron-lm/installed  ## Megatron-LM's pretrain loop, outside CI; needs micromamba
	tests/testbed/setup
	.tools/megatron-lm/bin/python -m pytest --frameworks tests/test_megatron_pretrain.py $(ARGS)

# tf_keras asks for the build of TensorFlow with CUDA, and needs nothing else.
.tools/tensorflow/installed: | .venv/installed
	$(BIN)/python -m pip install --quiet --upgrade --target $(@D) 'tensorflow-cpu==2.22.*'
	$(BIN)/python -m pip install --quiet --upgrade --target $(@D) --no-deps 'tf_keras==2.22.*'
	touch $@

test-tensorflow: install .tools/tensorflow/installed  ## TensorFlow's parameter-server jobs, outside CI; needs unshare and ip
	PYTHONPATH=. unshare --net --map-root-user sh -c 'ip link set lo up && exec "$$@"' - \
		$(BIN)/python -m pytest tests/roles/with_tensorflow.py $(ARGS)

# Composer needs torch 2.7.0 and its torchvision, which conda-forge has without CUDA.
.tools/composer/installed: pyproject.toml
	test -x $(@D)/bin/python || micromamba create -y -q -p $(abspath $(@D)) -c conda-forge python=3.11 pytorch-cpu=2.7.0 \
		'torchvision=0.22.0=cpu*' 'numpy<2.3' 'pillow<12' pip
	$(@D)/bin/python -m pip install --quiet '.[composer]' mosaicml==0.32.1 pytest pytest-timeout hypothesis paramiko
	touch $@

test-composer: install .tools/composer/installed  ## Composer's Trainer, outside CI; needs micromamba
	tests/testbed/setup
	.tools/composer/bin/python -m pytest --frameworks tests/test_composer.py $(ARGS)

# What depends most on torch's version: checkpoints, every parallelism, workers, the node check and hang reports.
ON_EACH := tests/ckpt/test_checkpointer.py tests/ckpt/test_native.py tests/ckpt/test_convert.py tests/ckpt/test_parallel.py \
	tests/proc/test_workers.py tests/check/test_check_jobs.py tests/watch/test_watch.py tests/watch/test_watch_jobs.py

test-versions: install  ## the oldest and newest torch and Python, outside CI; needs micromamba and 8 GB
	tests/testbed/setup
	tests/testbed/versions $(VERSIONS)
	$(BIN)/python -m pytest --versions $(ARGS)
	for pair in $(firstword $(VERSIONS)) $(lastword $(VERSIONS)); do \
		.tools/versions/$$pair/bin/python -m pytest -m 'not cluster' $(ON_EACH) $(ARGS) || exit; done

test-further: install  ## the longer fault scenarios, for which CI has no time
	tests/testbed/setup
	$(BIN)/python -m pytest --further $(ARGS)

.tools/oldest-s3fs/installed: pyproject.toml
	$(BIN)/python -m pip install --quiet --upgrade --target $(@D) s3fs==2025.2.0 'botocore==1.36.*' 'urllib3==1.26.*'
	touch $@

test-s3fs: install .tools/oldest-s3fs/installed  ## the stores' tests on the oldest s3fs, botocore and urllib3, outside CI
	tests/testbed/setup
	PYTHONPATH=.tools/oldest-s3fs $(BIN)/python -m pytest -m 'not cluster' tests/store/test_store.py tests/store/test_store_s3.py $(ARGS)

test-slurm: .venv/frameworks  ## all tests of the Slurm test cluster on Slurm 24.11, as root
	tests/testbed/setup
	$(BIN)/python -m pytest --slurm=24.11 -m cluster -k 'not 22.05' $(ARGS)
	$(BIN)/python -m pytest --slurm=24.11 -m cluster -k 'not 22.05' --further $(ARGS)

KUBERNETES ?= 1.34
.tools/kubernetes-%/bin/etcd:
	micromamba create -y -q -p $(abspath .tools/kubernetes-$*) -c conda-forge kubernetes-server=$* kubernetes-client=$* etcd

test-kubernetes: install .tools/kubernetes-$(KUBERNETES)/bin/etcd  ## jobs on a real control plane, outside CI; needs micromamba
	tests/testbed/setup
	KUBERNETES_BIN=.tools/kubernetes-$(KUBERNETES)/bin unshare --map-root-user --net \
		sh -c 'PATH=$$PATH:/usr/sbin ip link set lo up && exec "$$@"' sh $(BIN)/python -m pytest tests/kube/scenarios.py $(ARGS)

test-gpu: .venv/frameworks  ## the tests and the benchmark of the CUDA paths; needs one GPU
	$(BIN)/python -m pytest --gpu $(ARGS)
	$(BIN)/python benchmarks/run.py gpu

soak: install  ## seeded faults on the Slurm test cluster, as root: MINUTES=30 SEED=1 KINDS=worker,node,...
	tests/testbed/setup
	SOAK_MINUTES='$(MINUTES)' SOAK_SEED='$(SEED)' SOAK_KINDS='$(KINDS)' $(BIN)/python -m pytest -s -q tests/soak/soak.py

lint: install  ## ruff, mypy, shellcheck and import-linter
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/shellcheck .ci/run examples/kubernetes/*.sh benchmarks/setup sbin/*.sbatch tests/testbed/*
	$(BIN)/lint-imports

bench: install .venv/frameworks  ## the figures of docs/performance.md
	tests/testbed/setup
	benchmarks/setup
	$(BIN)/python benchmarks/run.py $(ARGS)

docs: install  ## write docs/configuration.md's table from the schema, and the chart of the figures
	$(BIN)/python docs/generate.py
	$(BIN)/python docs/chart.py
