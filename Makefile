# Each target runs in the first Python that has what it needs: $PYTHON, python3 or .venv. Failing that it makes .venv.
with_python = python="$$(python3 scripts/find_python.py $(1))" && "$$python"

.PHONY: demo test test-slow test-hosts lint dist check-install test-wheel

demo: export PYTHONPATH := $(CURDIR)$(if $(PYTHONPATH),:$(PYTHONPATH))
demo:
	@$(call with_python,demo) examples/demo.py

pytest = $(call with_python,test) -m pytest --numprocesses=logical --maxprocesses=8 --dist=loadgroup

# For example: make test ARGS="-k gelu -x"
test:
	@$(pytest) -m "not slow" $(ARGS)

test-slow:
	@$(pytest) -m slow $(ARGS)

# On the real Protenix, Boltz and OpenFold3, which the first run installs in .hosts.
test-hosts:
	@$(call with_python,dev) -m pytest tests/hosts/real_hosts.py $(ARGS)

lint:
	@$(call with_python,dev) -m ruff check . && "$$python" -m ruff format --check . && "$$python" -m mypy

# The sdist, and the wheel from it. setuptools would add every file that an old egg-info lists.
dist:
	@rm -f opkit_torch.egg-info/SOURCES.txt
	@$(call with_python,dev) -P -m build --no-isolation

check-install:
	@$(call with_python,dev) scripts/check_install.py

# For example: make test-wheel WHEEL=dist/opkit_torch-0.1.0-py3-none-any.whl ARGS="-k gelu"
test-wheel:
	@$(call with_python,test) scripts/test_wheel.py $(or $(WHEEL),$(error name the wheel, as WHEEL=dist/...)) $(ARGS)
