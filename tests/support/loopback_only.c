/* Preloaded into baresip, whose RTP and DNS sockets take every interface whatever its settings say. */
#include <netinet/in.h>
#include <sys/syscall.h>
#include <unistd.h>

int bind(int descriptor, const struct sockaddr *asked, socklen_t length)
{
    struct sockaddr_in four;
    struct sockaddr_in6 six;

    if (asked->sa_family == AF_INET) {
        four = *(const struct sockaddr_in *)asked;
        four.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
        asked = (const struct sockaddr *)&four;
    } else if (asked->sa_family == AF_INET6) {
        six = *(const struct sockaddr_in6 *)asked;
        six.sin6_addr = in6addr_loopback;
        asked = (const struct sockaddr *)&six;
    }
    return syscall(SYS_bind, descriptor, asked, length);
}
