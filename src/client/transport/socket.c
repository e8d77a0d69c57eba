/*
 * socket.c
 *		A mongoc_stream_t over a non-blocking socket.
 *
 * The driver's own sockets always wait until their timeout.  These sockets also check
 * the deadline of their context, which another thread can move earlier.
 *
 * This file runs on an I/O thread, so it must call no PostgreSQL function.
 */
#include "postgres.h"

#include <fcntl.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "client/transport/socket.h"

/* Differs from all of the driver's own stream types. */
#define STREAM_TYPE 1000

#define POLL_INTERVAL_MS 50

/* The driver's values.  The operating system's first probe would take two hours. */
#define KEEPALIVE_IDLE_SECS 120
#define KEEPALIVE_INTERVAL_SECS 10
#define KEEPALIVE_PROBE_COUNT 9

typedef struct Socket
{
	mongoc_stream_t stream;
	McdcSocketContext *context;
	int fd; /* -1 once failed */
	bool connecting;
	bool timed_out;
	bool would_block;
	struct addrinfo *addresses;
	struct addrinfo *next_address;
	char name[BSON_HOST_NAME_MAX + 7];
} Socket;

bool
mcdc_socket_deadline_passed(McdcSocketContext *context)
{
	return bson_get_monotonic_time() >= context->deadline;
}

void
mcdc_sleep_within_deadline(McdcSocketContext *context, int duration_ms)
{
	for (; duration_ms > 0 && !mcdc_socket_deadline_passed(context);
		 duration_ms -= POLL_INTERVAL_MS)
		(void) poll(NULL, 0, Min(duration_ms, POLL_INTERVAL_MS));
}

static void
record_error(Socket *sock, const char *reason)
{
	bson_snprintf(sock->context->last_error, sizeof(sock->context->last_error),
				  "%s: %s", sock->name, reason);
}

static void
record_errno(Socket *sock, int code)
{
	char buffer[BSON_ERROR_BUFFER_SIZE];

	record_error(sock, bson_strerror_r(code, buffer, sizeof(buffer)));
	errno = code;
}

static int
socket_close(mongoc_stream_t *stream)
{
	Socket *sock = (Socket *) stream;

	if (sock->fd >= 0)
		close(sock->fd);
	sock->fd = -1;
	return 0;
}

/* Keeps the system's value of a TCP option if that is lower than "limit". */
static void
limit_tcp_option(int fd, int option, int limit)
{
	int value;
	socklen_t length = sizeof(value);

	if (getsockopt(fd, IPPROTO_TCP, option, &value, &length) == 0 && value > limit)
		(void) setsockopt(fd, IPPROTO_TCP, option, &limit, sizeof(limit));
}

/* Failures are ignored: Unix sockets have none of these options. */
static void
set_tcp_options(int fd)
{
	int on = 1;

	(void) setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on));
	(void) setsockopt(fd, SOL_SOCKET, SO_KEEPALIVE, &on, sizeof(on));
#ifdef TCP_KEEPIDLE
	limit_tcp_option(fd, TCP_KEEPIDLE, KEEPALIVE_IDLE_SECS);
#else
	limit_tcp_option(fd, TCP_KEEPALIVE, KEEPALIVE_IDLE_SECS);
#endif
	limit_tcp_option(fd, TCP_KEEPINTVL, KEEPALIVE_INTERVAL_SECS);
	limit_tcp_option(fd, TCP_KEEPCNT, KEEPALIVE_PROBE_COUNT);
}

static void
start_connecting(Socket *sock, const struct sockaddr *address, socklen_t length)
{
	sock->fd = socket(address->sa_family, SOCK_STREAM, 0);
	sock->connecting = true;
	if (sock->fd >= 0 && fcntl(sock->fd, F_SETFD, FD_CLOEXEC) == 0 &&
		fcntl(sock->fd, F_SETFL, O_NONBLOCK) == 0 &&
		(connect(sock->fd, address, length) == 0 || errno == EINPROGRESS))
	{
		set_tcp_options(sock->fd);
		return;
	}
	record_errno(sock, errno);
	socket_close(&sock->stream);
}

static void
try_next_address(Socket *sock)
{
	for (; sock->fd < 0 && sock->next_address;
		 sock->next_address = sock->next_address->ai_next)
		start_connecting(sock, sock->next_address->ai_addr,
						 sock->next_address->ai_addrlen);
}

/* Handles a ready connecting socket.  Returns false if it is trying another address. */
static bool
finish_connecting(Socket *sock)
{
	int code = 0;
	socklen_t length = sizeof(code);

	(void) getsockopt(sock->fd, SOL_SOCKET, SO_ERROR, &code, &length);
	sock->connecting = false;
	if (code == 0)
	{
		/* Clear the error of an earlier address of this host. */
		if (strncmp(sock->context->last_error, sock->name, strlen(sock->name)) == 0)
			sock->context->last_error[0] = '\0';
		return true;
	}
	record_errno(sock, code);
	socket_close(&sock->stream);
	try_next_address(sock);
	return sock->fd < 0;
}

/*
 * A failed socket, and any socket after the deadline, reports POLLERR, because the
 * driver's scanner polls again after a result of -1 or 0.
 */
static ssize_t
socket_poll(mongoc_stream_poll_t *streams, size_t count, int32_t timeout_ms)
{
	McdcSocketContext *context = ((Socket *) streams[0].stream)->context;
	struct pollfd *fds = bson_malloc(count * sizeof(struct pollfd));
	int64 end_time = timeout_ms < 0 ?
						 MCDC_NO_DEADLINE :
						 bson_get_monotonic_time() + timeout_ms * INT64CONST(1000);
	ssize_t ready_count = 0;

	do
	{
		int64 remaining_ms = (end_time - bson_get_monotonic_time()) / 1000 + 1;
		bool deadline_passed = mcdc_socket_deadline_passed(context);
		bool any_failed = deadline_passed;

		for (size_t i = 0; i < count; i++)
		{
			fds[i] = (struct pollfd){.fd = ((Socket *) streams[i].stream)->fd,
									 .events = (short) streams[i].events};
			any_failed |= fds[i].fd < 0;
		}
		(void) poll(fds, count,
					any_failed || timeout_ms == 0 ?
						0 :
						(int) Max(0, Min(remaining_ms, POLL_INTERVAL_MS)));
		for (size_t i = 0; i < count; i++)
		{
			Socket *sock = (Socket *) streams[i].stream;

			streams[i].revents = fds[i].revents;
			if (fds[i].revents && sock->connecting && !finish_connecting(sock))
				streams[i].revents = 0;
			if (deadline_passed && sock->fd >= 0)
				record_errno(sock, ETIMEDOUT);
			if (deadline_passed || sock->fd < 0)
				streams[i].revents = POLLERR;
			ready_count += streams[i].revents != 0;
		}
	} while (ready_count == 0 && bson_get_monotonic_time() < end_time);

	bson_free(fds);
	return ready_count;
}

/*
 * Returns false, with errno set, if the socket cannot be used.  Never sets EINTR, after
 * which the driver's TLS layer would retry.
 */
static bool
wait_for_socket(Socket *sock, int events, int32_t timeout_ms)
{
	mongoc_stream_poll_t request = {.stream = &sock->stream, .events = events};
	int limit_ms = sock->context->inactivity_timeout_ms;

	if (limit_ms > 0 && (timeout_ms < 0 || timeout_ms > limit_ms))
		timeout_ms = limit_ms;
	if (socket_poll(&request, 1, timeout_ms) == 0)
	{
		sock->would_block = timeout_ms == 0;
		sock->timed_out = timeout_ms != 0;
		if (sock->timed_out)
			record_errno(sock, ETIMEDOUT);
		else
			errno = EAGAIN;
		return false;
	}
	errno = ECANCELED;
	return sock->fd >= 0 && !mcdc_socket_deadline_passed(sock->context);
}

/* Reads or writes at least "min_bytes".  Returns the count, or -1 with errno set. */
static ssize_t
transfer_bytes(Socket *sock, int direction, const mongoc_iovec_t *iov, size_t iov_count,
			   size_t min_bytes, int32_t timeout_ms)
{
	size_t total = 0;
	size_t offset = 0;

	sock->timed_out = sock->would_block = false;
	if ((sock->fd < 0 || sock->connecting) &&
		!wait_for_socket(sock, POLLOUT, timeout_ms))
		return -1;
	while (iov_count > 0 && (total == 0 || total < min_bytes))
	{
		char *bytes = (char *) iov->iov_base + offset;
		size_t length = iov->iov_len - offset;
		ssize_t transferred = 0;

		if (length > 0)
			transferred = direction == POLLIN ?
							  recv(sock->fd, bytes, length, 0) :
							  send(sock->fd, bytes, length, MSG_NOSIGNAL);
		if (transferred < 0 && errno == EAGAIN)
		{
			if (!wait_for_socket(sock, direction, timeout_ms))
				return sock->would_block && total > 0 ? (ssize_t) total : -1;
			continue;
		}
		if (transferred <= 0 && length > 0)
		{
			record_errno(sock, transferred == 0 ? ECONNRESET : errno);
			return -1;
		}
		total += transferred;
		offset += transferred;
		if (offset == iov->iov_len)
			iov++, iov_count--, offset = 0;
	}
	return (ssize_t) total;
}

static ssize_t
socket_readv(mongoc_stream_t *stream, mongoc_iovec_t *iov, size_t iov_count,
			 size_t min_bytes, int32_t timeout_ms)
{
	return transfer_bytes((Socket *) stream, POLLIN, iov, iov_count, min_bytes,
						  timeout_ms);
}

static ssize_t
socket_writev(mongoc_stream_t *stream, mongoc_iovec_t *iov, size_t iov_count,
			  int32_t timeout_ms)
{
	char buffer[8192];
	mongoc_iovec_t combined = {.iov_base = buffer};
	size_t copied_count = 0;

	/* A command consists of several buffers; send a small one as one packet. */
	for (; copied_count < iov_count &&
		   combined.iov_len + iov[copied_count].iov_len <= sizeof(buffer);
		 copied_count++)
	{
		memcpy(buffer + combined.iov_len, iov[copied_count].iov_base,
			   iov[copied_count].iov_len);
		combined.iov_len += iov[copied_count].iov_len;
	}
	if (copied_count == iov_count)
		return transfer_bytes((Socket *) stream, POLLOUT, &combined, 1, SIZE_MAX,
							  timeout_ms);
	return transfer_bytes((Socket *) stream, POLLOUT, iov, iov_count, SIZE_MAX,
						  timeout_ms);
}

static void
socket_destroy(mongoc_stream_t *stream)
{
	Socket *sock = (Socket *) stream;

	socket_close(stream);
	if (sock->addresses != NULL)
		freeaddrinfo(sock->addresses);
	bson_free(sock);
}

static int
socket_flush(mongoc_stream_t *stream)
{
	return 0;
}

static bool
socket_check_closed(mongoc_stream_t *stream)
{
	Socket *sock = (Socket *) stream;
	char byte;
	ssize_t peeked = recv(sock->fd, &byte, 1, MSG_PEEK);

	return peeked == 0 || (peeked < 0 && errno != EAGAIN);
}

static bool
socket_timed_out(mongoc_stream_t *stream)
{
	return ((Socket *) stream)->timed_out;
}

static bool
socket_should_retry(mongoc_stream_t *stream)
{
	return ((Socket *) stream)->would_block;
}

static Socket *
create_unconnected_socket(McdcSocketContext *context, const mongoc_host_list_t *host)
{
	Socket *sock = bson_malloc0(sizeof(Socket));

	sock->stream = (mongoc_stream_t){.type = STREAM_TYPE,
									 .destroy = socket_destroy,
									 .close = socket_close,
									 .flush = socket_flush,
									 .writev = socket_writev,
									 .readv = socket_readv,
									 .check_closed = socket_check_closed,
									 .poll = socket_poll,
									 .timed_out = socket_timed_out,
									 .should_retry = socket_should_retry};
	sock->context = context;
	sock->fd = -1;
	bson_strncpy(sock->name, host->host_and_port, sizeof(sock->name));
	return sock;
}

static void
connect_unix(Socket *sock, const char *path)
{
	struct sockaddr_un address = {.sun_family = AF_UNIX};

	/* Checked here too, because a replica set can advertise any name. */
	if (!sock->context->allow_unix_sockets)
	{
		record_errno(sock, EACCES);
		return;
	}
	bson_strncpy(address.sun_path, path, sizeof(address.sun_path));
	start_connecting(sock, (struct sockaddr *) &address, sizeof(address));
}

static void
connect_tcp(Socket *sock, const mongoc_host_list_t *host)
{
	struct addrinfo hints = {.ai_family = host->family, .ai_socktype = SOCK_STREAM};
	char port[8];
	int status;

	bson_snprintf(port, sizeof(port), "%u", host->port);
	status = getaddrinfo(host->host, port, &hints, &sock->addresses);
	if (status != 0)
		record_error(sock, gai_strerror(status));
	sock->next_address = sock->addresses;
	try_next_address(sock);
}

/*
 * The driver's stream initiator.  It never returns NULL, which can deadlock libmongoc
 * before 1.24.3: after a failure it returns a socket that reports POLLERR.
 */
static mongoc_stream_t *
open_stream(const mongoc_uri_t *uri, const mongoc_host_list_t *host, void *arg,
			bson_error_t *error)
{
	McdcSocketContext *context = arg;
	Socket *sock = create_unconnected_socket(context, host);
	mongoc_stream_t *tls_stream;

	if (mcdc_socket_deadline_passed(context))
		record_errno(sock, ETIMEDOUT);
	else if (host->family == AF_UNIX)
		connect_unix(sock, host->host);
	else
		connect_tcp(sock, host);
	if (sock->fd < 0 || !mongoc_uri_get_tls(uri))
		return &sock->stream;

	tls_stream = mongoc_stream_tls_new_with_hostname(&sock->stream, host->host,
													 &context->tls, true);
	if (tls_stream != NULL)
		return tls_stream;
	record_error(
		sock,
		"could not load tlsCAFile or tlsCertificateKeyFile, or its password is wrong");
	socket_close(&sock->stream);
	return &sock->stream;
}

void
mcdc_install_socket_context(mongoc_client_t *client, const mongoc_uri_t *uri,
							McdcSocketContext *context)
{
	bool insecure = mongoc_uri_get_option_as_bool(uri, MONGOC_URI_TLSINSECURE, false);

	mongoc_client_set_stream_initiator(client, open_stream, context);
	if (!mongoc_uri_get_tls(uri))
		return;

	context->tls = (mongoc_ssl_opt_t){
		.pem_file =
			mongoc_uri_get_option_as_utf8(uri, MONGOC_URI_TLSCERTIFICATEKEYFILE, NULL),
		.pem_pwd = mongoc_uri_get_option_as_utf8(
			uri, MONGOC_URI_TLSCERTIFICATEKEYFILEPASSWORD, NULL),
		.ca_file = mongoc_uri_get_option_as_utf8(uri, MONGOC_URI_TLSCAFILE, NULL),
		.weak_cert_validation = mongoc_uri_get_option_as_bool(
			uri, MONGOC_URI_TLSALLOWINVALIDCERTIFICATES, insecure),
		.allow_invalid_hostname = mongoc_uri_get_option_as_bool(
			uri, MONGOC_URI_TLSALLOWINVALIDHOSTNAMES, insecure)};

	/*
	 * Setting an initiator disabled the scanner's TLS handshake; this enables it again.
	 */
	mongoc_client_set_ssl_opts(client, &context->tls);
}
