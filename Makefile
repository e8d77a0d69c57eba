EXTENSION = mongo_cdc_fdw
MODULE_big = mongo_cdc_fdw
PGFILEDESC = "mongo_cdc_fdw - query, write and replicate MongoDB"

top := $(dir $(lastword $(MAKEFILE_LIST)))
EXTVERSION := $(shell sed -n "s/^default_version = '\(.*\)'/\1/p" $(top)$(EXTENSION).control)

OBJS := $(patsubst $(top)%.c,%.o,$(top)mongo_cdc_fdw.c $(sort $(shell find $(top)src -name '*.c')))
DATA = $(sort $(notdir $(wildcard $(top)$(EXTENSION)--*.sql)))
REGRESS = $(sort $(basename $(notdir $(wildcard $(top)sql/*.sql))))

PKG_CONFIG ?= pkg-config
MONGOC ?= $(shell $(PKG_CONFIG) --exists mongoc2 2>/dev/null && echo mongoc2 || echo libmongoc-1.0)
PG_CPPFLAGS = -I$(top)src -DMCDC_VERSION='"$(EXTVERSION)"' \
	$(patsubst -I%,-isystem %,$(shell $(PKG_CONFIG) --cflags $(MONGOC)))
C_STANDARD = -std=gnu23
PG_CFLAGS = $(C_STANDARD) -pthread -MMD -fno-semantic-interposition
SHLIB_LINK = $(shell $(PKG_CONFIG) --libs $(MONGOC)) -pthread
EXTRA_CLEAN = $(OBJS:.o=.d)

# The JIT would find nothing here worth inlining.
override with_llvm = no

PG_CONFIG ?= pg_config
PGXS := $(shell $(PG_CONFIG) --pgxs 2>/dev/null)
include $(PGXS)

all install $(OBJS): | prerequisites
.PHONY: prerequisites
prerequisites:
	@test -f "$$($(PG_CONFIG) --includedir-server)/postgres.h" && $(PKG_CONFIG) --exists $(MONGOC) || { \
		echo "The build needs pg_config with PostgreSQL's server headers, pkg-config and libmongoc." >&2; \
		echo "See Install in README.md." >&2; false; }

# Expanded only when a file is compiled, so that "sudo make install" needs no compiler.
COMPILE.c += $(if $(shell test "$$(echo __GNUC__ | $(CC) -E -P -)" -ge 16 2>/dev/null && echo ok),,$(error \
	The build needs GCC 16 or later, but CC=$(CC) is "$(shell $(CC) --version 2>&1 | head -n 1)". \
	Put GCC 16 first on PATH, or run: make CC=gcc-16))

src/sync/version.o: $(top)$(EXTENSION).control

-include $(OBJS:.o=.d)

# A dependency file can name a header that has been deleted.
%.h: ;

# For a build in another directory, as Debian's is.
ifdef VPATH
$(shell mkdir -p $(dir $(OBJS)))
endif

-include dev.mk
