"""The verification of servers' certificates, for every TLS client in Housecall."""

import ssl

# From Python 3.13, this flag rejects a certificate that lacks extensions which RFC 5280 requires,
# such as a key usage. Many private certificate authorities lack them, and curl, Docker and browsers
# accept those. The signatures, the dates and the host name are verified without the flag.
EXCLUDED_VERIFY_FLAG = ssl.VERIFY_X509_STRICT


def allow_nonconforming_certificates(context: ssl.SSLContext) -> ssl.SSLContext:
    """Clear EXCLUDED_VERIFY_FLAG in `context`, and return `context`."""
    context.verify_flags &= ~EXCLUDED_VERIFY_FLAG
    return context
