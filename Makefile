PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo docs test lint

demo: .venv/.package
	$(BIN)/datamodules demo

# Any warning, such as a broken link, fails the build.
docs: .venv/.tools
	$(BIN)/sphinx-build --quiet --fail-on-warning --fresh-env --conf-dir docs/site . build/site
	@echo "Open build/site/index.html"

test: .venv/.tools
	$(BIN)/pytest -n 2 --dist loadfile

lint: .venv/.tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.package: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

# moto, the S3 server of the tests, needs the boto3 that goes with s3fs's botocore. Asked for both
# at once, pip searches for many minutes, so it is told the version in a second step.
.venv/.tools: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable ".[test,lint,docs]"
	version=$$($(BIN)/python -c "import botocore; print(botocore.__version__)") && \
	$(BIN)/pip install --quiet "moto[s3]>=5" flask flask-cors "botocore==$$version" "boto3<=$$version"
	touch $@ .venv/.package
