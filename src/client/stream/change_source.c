/*
 * change_source.c
 *		Switches between the change stream and the oplog reader.
 *
 * MongoDB reads an oplog entry about ten times faster than it generates a change event,
 * which matters only in a backlog.  A source therefore starts with the change stream,
 * which also checks the privileges and the resume position.  When the stream finds a
 * backlog, it pauses, and an oplog reader continues up to the current commit point or
 * the first unsupported entry.  The stream then resumes at the reader's position.
 *
 * After each switch to the stream, it reads at least one batch.  That gets it past the
 * unsupported entry, and bounds the cost of switching if there are many of them.
 */
#include "postgres.h"

#include "client/stream/change_source.h"
#include "client/stream/oplog_reader.h"

struct McdcChangeSource
{
	MemoryContext context;
	McdcConnection *connection;
	McdcStreamOptions options;
	int batch_size;

	McdcChangeStream *stream;
	McdcOplogReader *reader; /* NULL unless it has taken over from "stream" */
	const char *capture_method;
};

McdcChangeSource *
mcdc_source_open(List *connections, const McdcStreamOptions *options,
				 const McdcResumePosition *start, int batch_size, int await_ms,
				 bool may_read_oplog)
{
	McdcChangeSource *source = palloc(sizeof(McdcChangeSource));

	*source = (McdcChangeSource){
		.context = CurrentMemoryContext,
		.connection = linitial(connections),
		.options = *options,
		.batch_size = batch_size,
		.stream = mcdc_stream_open(connections, options, start, batch_size, await_ms)};
	if (may_read_oplog && mcdc_oplog_reader_is_supported(source->connection, options))
		mcdc_stream_pause_at_backlog(source->stream, 0);
	return source;
}

/* Reads the backlog at "start_time" from the oplog if possible, or else from the
 * stream. */
static void
switch_to_oplog(McdcChangeSource *source, McdcClusterTime start_time)
{
	MemoryContext old_context = MemoryContextSwitchTo(source->context);
	bool is_permanent;

	source->reader = mcdc_oplog_reader_open(
		source->connection, &source->options, start_time, source->batch_size,
		mcdc_stream_get_stats(source->stream), &is_permanent);
	MemoryContextSwitchTo(old_context);
	if (source->reader != NULL)
		mcdc_stream_close_cursors(source->stream);
	else if (!is_permanent)
		mcdc_stream_pause_at_backlog(source->stream, source->batch_size);
}

static void
switch_to_stream(McdcChangeSource *source)
{
	McdcResumePosition position = *mcdc_oplog_reader_get_position(source->reader);

	/* Closing cancels the reader's request, behind which the stream's would queue. */
	position.token = mcdc_doc_copy(position.token);
	mcdc_oplog_reader_close(source->reader);
	source->reader = NULL;
	mcdc_stream_reopen_at(source->stream, &position);
	mcdc_stream_pause_at_backlog(source->stream, source->batch_size);
}

const McdcEvent *
mcdc_source_next_event(McdcChangeSource *source, bool stop_at_boundary)
{
	for (;;)
	{
		const McdcEvent *event =
			source->reader ?
				mcdc_oplog_reader_next_event(source->reader, stop_at_boundary) :
				mcdc_stream_next_event(source->stream, stop_at_boundary);
		McdcClusterTime backlog_time;

		if (event != NULL)
		{
			source->capture_method = source->reader ? "oplog" : "change_stream";
			return event;
		}
		if (source->reader != NULL && mcdc_oplog_reader_is_finished(source->reader))
			switch_to_stream(source);
		else if ((backlog_time = mcdc_stream_take_backlog_time(source->stream)) != 0)
			switch_to_oplog(source, backlog_time);
		else
			return NULL;
	}
}

bool
mcdc_source_poll(McdcChangeSource *source)
{
	return source->reader ? mcdc_oplog_reader_poll(source->reader) :
							mcdc_stream_poll(source->stream);
}

void
mcdc_source_advance_high_water_mark(McdcChangeSource *source,
									McdcClusterTime target_time,
									McdcConnection *spare_connection)
{
	/* A reader reaches the end of its range without new entries. */
	if (source->reader == NULL)
		mcdc_stream_advance_high_water_mark(source->stream, target_time,
											spare_connection);
}

const McdcResumePosition *
mcdc_source_get_position(const McdcChangeSource *source)
{
	return source->reader ? mcdc_oplog_reader_get_position(source->reader) :
							mcdc_stream_get_position(source->stream);
}

McdcStreamStats *
mcdc_source_get_stats(McdcChangeSource *source)
{
	return mcdc_stream_get_stats(source->stream);
}

bool
mcdc_source_is_history_lost(const McdcChangeSource *source)
{
	return mcdc_stream_is_history_lost(source->stream);
}

const char *
mcdc_source_get_capture_method(const McdcChangeSource *source)
{
	return source->capture_method;
}
