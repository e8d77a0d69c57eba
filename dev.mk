# Targets for working on the extension; CONTRIBUTING.md describes them.

# Not "?=": PGXS sets it too, to nothing where PostgreSQL has no PL/Python.
PYTHON = $$(tools/fetch-dependency python test$(if $(filter 4.2,$(MONGODB_VERSION)),-mongodb-4-2))/python
POSTGRESQL_VERSIONS = 15 16 17 18
MONGODB_VERSIONS = 4.2 6.0 7.0 8.0 8.3

.PHONY: setup built test test-matrix chaos demo bench chart docs dist deb lint format

# Fetch MongoDB first, because it is the dependency most likely to be unavailable.
setup:
	@tools/fetch-dependency mongodb $(MONGODB_VERSION) >/dev/null
	@PG_CONFIG=$(PG_CONFIG) tools/install-packages

# Debian's PostgreSQL hangs at start when AddressSanitizer is preloaded; conda-forge's does not.
POSTGRESQL_VERSION ?= $(if $(SANITIZE),$(lastword $(POSTGRESQL_VERSIONS)))
build_dir = $(if $(POSTGRESQL_VERSION),build/postgresql-$(POSTGRESQL_VERSION)$(if $(SANITIZE),-sanitized),.)
pg_config = $(if $(POSTGRESQL_VERSION),$$(tools/fetch-dependency postgresql $(POSTGRESQL_VERSION))/pg_config,$(PG_CONFIG))
# The server has no assertions, but those of the extension work without them.
sanitizers = -fsanitize=address,undefined -fno-sanitize-recover=all -DUSE_ASSERT_CHECKING
python = PYTHONPATH=test PG_CONFIG=$(pg_config) BUILD_DIR=$(build_dir) $(PYTHON)

# Use a sub-make, because setup may have installed PGXS after this make parsed the Makefile.
built: setup
ifeq ($(POSTGRESQL_VERSION),)
	@$(MAKE) --silent --jobs=$$(nproc) all
else
	@PG_CONFIG=$(pg_config) $(if $(SANITIZE),COPT='$(sanitizers)') tools/build-out-of-tree $(build_dir)
endif

# Each word of TESTS is a script in sql/, the NAME of a test_NAME.py, or an argument for pytest.
selected = $(or $(strip $(if $(wildcard sql/$(1).sql),'test/test_regress.py::test_script[$(1)]') \
	$(wildcard test/test_$(1).py test/*/test_$(1).py)),$(1))

# The whole suite runs one file at a time in each of JOBS processes, which have their own servers.
JOBS = 3

test: built
	@$(python) -m pytest $(if $(TESTS)$(K),,--numprocesses=$(JOBS) --dist=loadfile) \
		$(foreach word,$(TESTS),$(call selected,$(word))) $(if $(K),-k '$(K)')

test-matrix:
	@failed=; for postgresql in $(POSTGRESQL_VERSIONS); do for mongodb in $(MONGODB_VERSIONS); do \
		echo "PostgreSQL $$postgresql, MongoDB $$mongodb"; \
		$(MAKE) --silent test POSTGRESQL_VERSION=$$postgresql MONGODB_VERSION=$$mongodb || \
			failed="$$failed $$postgresql/$$mongodb"; \
	done; done; \
	test -z "$$failed" || { echo "Failed (PostgreSQL/MongoDB):$$failed"; false; }

chaos: built
	@FAULTS=$(or $(FAULTS),500) SEED=$(or $(SEED),$$$$) FAILED_STATEMENTS=10000 $(python) \
		-m pytest -s test/test_chaos.py test/client/test_interrupts.py

# URI may contain a password, so pass it through the environment without expansion.
unexport URI
demo: export DEMO_URI := $(value URI)
demo: export DEMO_DATABASE := $(value DATABASE)
demo: built
	@$(python) demo/demo.py

docs: built
	@$(python) -m support.options_page

build/baseline_client: bench/baseline_client.c | setup
	@mkdir -p build
	$(CC) $(C_STANDARD) -O2 -Wall $(COPT) -o $@ $< $$($(PKG_CONFIG) --cflags --libs $(MONGOC))

bench: built build/baseline_client
	@$(python) -m bench $(ROWS) $(if $(QUICK),--quick) $(DOCUMENTS:%=--documents=%) \
		$(EVENTS:%=--events=%) $(RUNS:%=--runs=%)

chart:
	$(PYTHON) bench/chart.py <docs/performance.md >docs/performance.svg

# Packages contain only committed files.
release = $(shell sed -n 's/^  "version": "\(.*\)",/mongo_cdc_fdw-\1/p' META.json)

dist:
	@mkdir -p build
	git archive --prefix=$(release)/ --output=build/$(release).tar.gz HEAD

deb: dist
	@tools/install-packages deb
	rm -rf build/$(release)
	tar -C build -xf build/$(release).tar.gz
	cd build/$(release) && pg_buildext updatecontrol && \
		MAKEFLAGS= dpkg-buildpackage --build=binary --no-sign

# Wrap only pg_regress itself, because PGXS may prefix it with other commands.
ifndef MONGO_CDC_TEST_URI
with_mongodb = PYTHONPATH=test $(PYTHON) -m support.with_mongodb
pg_regress_installcheck := $(patsubst %/pg_regress,$(with_mongodb) %/pg_regress,$(pg_regress_installcheck))
endif

# FILES restricts the files to format or lint: make lint FILES='src/fdw/*'
shell_scripts = .ci/run $(filter-out tools/check-layers,$(wildcard tools/*))
python_files = %.py tools/check-layers
linters = $$(tools/fetch-dependency python lint)
FILES = mongo_cdc_fdw.c src/*/* src/*/*/* bench/* bench/*/* demo/* test/* test/*/* tools/* .ci/run
files = $(filter $(1),$(wildcard $(FILES)))
on_files = $(if $(call files,$(2)),$(1) $(call files,$(2)))

format:
	$(call on_files,clang-format-22 -i,%.c %.h)
	$(call on_files,$(linters)/black --quiet,$(python_files))

lint:
	@tools/install-packages lint
	$(linters)/python tools/check-layers
	@$(call on_files,clang-format-22 --dry-run --Werror,%.c %.h)
	@$(call on_files,$(linters)/black --quiet --check --diff,$(python_files))
	@$(call on_files,$(linters)/flake8,$(python_files))
	@$(call on_files,$(linters)/mypy,bench/%.py demo/%.py tools/check-layers)
	@$(call on_files,shellcheck,$(shell_scripts))
	COPT=-Werror tools/build-out-of-tree build/lint
	@echo $(call files,%.c) | xargs -r -n 1 | xargs -r -P $$(nproc) -I{} \
		clang-tidy-22 --quiet {} -- $(C_STANDARD) -fno-caret-diagnostics -DUSE_ASSERT_CHECKING $(CPPFLAGS)
