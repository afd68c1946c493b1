//! The crate's one error type.

use std::sync::Arc;
use std::{fmt, io};

use crate::sys::late;

/// The result of a call into this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The category of an [`Error`], for your code to match on. The error's message has the details and the remedy.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The machine has no RDMA device, or none with that name or for that address.
    ///
    /// With the feature `dlopen`, a machine without libibverbs or librdmacm gives this kind too, with the
    /// [`errno`](Error::errno) `ELIBACC`. So this is the one kind on which to fall back to TCP.
    NoDevice,
    /// The device, or the installed rdma-core, lacks the feature.
    Unsupported,
    /// An argument is wrong, whatever state its object is in.
    InvalidInput,
    /// A range reaches past the end of a buffer or region.
    OutOfBounds,
    /// A work request has more segments than its queue takes.
    TooManySegments,
    /// Inline data is longer than the queue pair takes.
    InlineTooLarge,
    /// A message, a datagram or private data is longer than allowed.
    MessageTooLarge,
    /// The work queue is full. Poll for completions and try again.
    QueueFull,
    /// The completion queue is too small for the queue pairs that use it.
    CqTooSmall,
    /// The completion queue overflowed and lost completions.
    CqOverrun,
    /// The queue pair is not connected yet.
    NotConnected,
    /// The queue pair has failed, or was reset or dropped before the work request finished.
    QpFailed,
    /// The peer refused access to its memory.
    RemoteAccess,
    /// The device reported another failure of a work request.
    RequestFailed,
    /// The locked-memory limit is too low.
    LockedMemory,
    /// Memory, file descriptors or device resources ran out, or the rdma cgroup allows no more.
    Exhausted,
    /// The process may not use the device or the feature.
    PermissionDenied,
    /// The object is still in use.
    Busy,
    /// The call would have to wait.
    WouldBlock,
    /// The time allowed has passed.
    TimedOut,
    /// Something else listens on the address.
    AddrInUse,
    /// The peer cannot be reached, or stopped answering.
    Unreachable,
    /// Nobody listens on the address.
    ConnectionRefused,
    /// The peer rejected the connection; see [`Error::private_data`].
    Rejected,
    /// The connection has ended.
    Disconnected,
    /// The peer sent something that the protocol does not allow.
    Protocol,
    /// The device failed or was removed.
    DeviceFailed,
    /// None of the others; see [`Error::errno`].
    Other,
    /// Your code or the peer gave a transfer up before it had finished.
    Cancelled,
}

impl ErrorKind {
    fn of_errno(errno: i32) -> Self {
        match errno {
            libc::ENODEV | libc::EADDRNOTAVAIL | libc::ELIBACC => Self::NoDevice,
            libc::EOPNOTSUPP | libc::ENOSYS | libc::EPROTONOSUPPORT => Self::Unsupported,
            libc::EINVAL => Self::InvalidInput,
            libc::ENOMEM | libc::EMFILE | libc::ENFILE | libc::ENOSPC | libc::ENOBUFS => Self::Exhausted,
            libc::EACCES | libc::EPERM => Self::PermissionDenied,
            libc::EBUSY => Self::Busy,
            // Callers deal with a descriptor that would block, so here it means a limit.
            libc::EAGAIN => Self::Exhausted,
            libc::ETIMEDOUT => Self::TimedOut,
            libc::EADDRINUSE => Self::AddrInUse,
            libc::ENETUNREACH | libc::EHOSTUNREACH | libc::ENETDOWN => Self::Unreachable,
            libc::ECONNREFUSED => Self::ConnectionRefused,
            libc::ECONNRESET | libc::EPIPE => Self::Disconnected,
            libc::ENOTCONN => Self::NotConnected,
            libc::EIO => Self::DeviceFailed,
            _ => Self::Other,
        }
    }

    fn as_io(self) -> io::ErrorKind {
        use io::ErrorKind as Io;
        match self {
            Self::NoDevice => Io::NotFound,
            Self::Unsupported => Io::Unsupported,
            Self::InvalidInput | Self::OutOfBounds | Self::TooManySegments => Io::InvalidInput,
            Self::InlineTooLarge | Self::MessageTooLarge | Self::CqTooSmall => Io::InvalidInput,
            Self::QueueFull | Self::WouldBlock => Io::WouldBlock,
            Self::NotConnected => Io::NotConnected,
            Self::QpFailed | Self::Cancelled => Io::ConnectionAborted,
            Self::RemoteAccess | Self::PermissionDenied => Io::PermissionDenied,
            Self::LockedMemory | Self::Exhausted => Io::OutOfMemory,
            Self::Busy => Io::ResourceBusy,
            Self::TimedOut => Io::TimedOut,
            Self::AddrInUse => Io::AddrInUse,
            Self::Unreachable => Io::HostUnreachable,
            Self::ConnectionRefused | Self::Rejected => Io::ConnectionRefused,
            Self::Disconnected => Io::ConnectionReset,
            Self::Protocol => Io::InvalidData,
            Self::CqOverrun | Self::RequestFailed | Self::DeviceFailed | Self::Other => Io::Other,
        }
    }
}

/// The error of every fallible call in this crate.
///
/// Match on its [`kind`](Self::kind). Its message says what was tried, which value was wrong, what the limit is and how
/// to fix it.
///
/// An `Error` converts to and from [`io::Error`]. `Debug` prints the kind and then the same text as `Display`, so
/// returning an `Error` from `main` gives a readable message.
#[derive(Clone)]
pub struct Error(Repr);

/// A busy program meets a full queue and a call that would block all the time, so those two do not allocate.
#[derive(Clone)]
#[repr(usize)]
enum Repr {
    Bare(ErrorKind),
    Full { send: bool, depth: u32 },
    Detailed(Arc<Detail>),
}

struct Detail {
    kind: ErrorKind,
    errno: Option<i32>,
    message: String,
    private_data: Vec<u8>,
}

impl Repr {
    const VARIANTS: usize = 3;
}

/// Stops compiling when `Repr` gets a variant, which `VARIANTS` must then count.
const _: fn(&Repr) -> usize = |(Repr::Bare(_) | Repr::Full { .. } | Repr::Detailed(_))| Repr::VARIANTS;

impl Error {
    /// Tells the compiler that an error from a cold function is one. `Ok` is kept as a spare value of the tag, so it
    /// would otherwise take the call for one that may return to the caller's loop, and save registers for it.
    #[inline(always)]
    #[allow(unsafe_code)]
    pub(crate) fn vouched(self) -> Self {
        // SAFETY: a `repr(usize)` enum begins with its tag, which counts the variants from zero.
        unsafe { std::hint::assert_unchecked((&raw const self.0).cast::<usize>().read() < Repr::VARIANTS) };
        self
    }

    /// Makes an error with a message of your own, for protocols that are built on this crate.
    #[cold]
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self::detailed(kind, None, message.into(), Vec::new())
    }

    /// What went wrong.
    pub fn kind(&self) -> ErrorKind {
        match &self.0 {
            Repr::Bare(kind) => *kind,
            Repr::Full { .. } => ErrorKind::QueueFull,
            Repr::Detailed(detail) => detail.kind,
        }
    }

    /// The error number, if the error came from a C function or a system call.
    #[doc(alias = "rdma_seterrno")]
    pub fn errno(&self) -> Option<i32> {
        self.detail().and_then(|detail| detail.errno)
    }

    /// Whether the same call can succeed once completions have been polled.
    pub fn is_retryable(&self) -> bool {
        matches!(self.kind(), ErrorKind::QueueFull | ErrorKind::WouldBlock)
    }

    /// The private data that the peer sent with its rejection, or nothing for other errors. InfiniBand and RoCE pad
    /// the data with zeros.
    pub fn private_data(&self) -> &[u8] {
        self.detail().map_or(&[], |detail| &detail.private_data)
    }

    /// Returns the error with `context` put before its message. The kind, the errno and the private data stay.
    ///
    /// ```
    /// # use rdma_verbs::{Error, ErrorKind};
    /// let cause = Error::from(std::io::Error::from_raw_os_error(24));
    /// let error = cause.context("cannot open the journal");
    /// assert!(error.to_string().starts_with("cannot open the journal: Too many open files"));
    /// assert_eq!((error.kind(), error.errno()), (ErrorKind::Exhausted, Some(24)));
    /// ```
    #[cold]
    #[must_use]
    pub fn context(&self, context: impl fmt::Display) -> Self {
        self.retold(self.kind(), format!("{context}: {self}"))
    }

    /// An error that this one has caused, and whose errno and private data it keeps.
    #[cold]
    pub(crate) fn retold(&self, kind: ErrorKind, message: String) -> Self {
        Self::detailed(kind, self.errno(), message, self.private_data().to_vec())
    }

    fn detail(&self) -> Option<&Detail> {
        match &self.0 {
            Repr::Detailed(detail) => Some(detail),
            _ => None,
        }
    }

    pub(crate) fn detailed(kind: ErrorKind, errno: Option<i32>, message: String, private_data: Vec<u8>) -> Self {
        Self(Repr::Detailed(Arc::new(Detail { kind, errno, message, private_data })))
    }

    pub(crate) fn full(send: bool, depth: u32) -> Self {
        Self(Repr::Full { send, depth })
    }

    /// An error whose cause is known better than its `errno` tells.
    #[cold]
    pub(crate) fn explained(kind: ErrorKind, errno: i32, message: String) -> Self {
        Self::detailed(kind, Some(errno), message, Vec::new())
    }

    /// The C function `call` failed while the crate tried to do `action`.
    #[cold]
    pub(crate) fn os(errno: i32, call: &str, action: impl fmt::Display) -> Self {
        if let Some(cause) = Self::lack_of_rdma_core(errno, call) {
            return Self::explained(ErrorKind::of_errno(errno), errno, format!("cannot {action}: {cause}"));
        }
        let advice = match errno {
            libc::EMFILE => "; raise the limit on open files with `ulimit -n`",
            libc::ENOMEM => "; free some resources, or raise the locked-memory limit with `ulimit -l`",
            libc::EACCES => "; the user needs read and write access to /dev/infiniband/*",
            libc::EAGAIN => "; a limit is reached, such as `rdma.max` of this process's cgroup or of one above it",
            libc::EIO => "; the device has failed or was removed",
            _ => "",
        };
        let cause = io::Error::from_raw_os_error(errno);
        Self::explained(ErrorKind::of_errno(errno), errno, format!("cannot {action}: {call}: {cause}{advice}"))
    }

    /// Names the library or the function whose absence has made `call` fail, if that is why it did.
    fn lack_of_rdma_core(errno: i32, call: &str) -> Option<String> {
        match errno {
            libc::ELIBACC => [&late::VERBS, &late::CM].into_iter().find_map(|library| {
                let (cause, late::Library { debs, rpms, .. }) = (library.load().err()?, library);
                Some(format!("{cause} (install {debs} on Debian and Ubuntu, or {rpms} on Fedora and RHEL)"))
            }),
            libc::EOPNOTSUPP if late::is_lacking(call) => {
                Some(format!("the installed rdma-core lacks {call} (install a newer one)"))
            }
            _ => None,
        }
    }

    /// A system call or a call into std failed while the crate tried to do `action`.
    #[cold]
    pub(crate) fn system(cause: impl Into<io::Error>, action: &str) -> Self {
        let cause = Self::from(cause.into());
        let (kind, advice) = match cause.kind() {
            ErrorKind::Exhausted => (ErrorKind::Exhausted, "; see the limit on open files, `ulimit -n`"),
            ErrorKind::WouldBlock => (ErrorKind::Exhausted, "; see the limit on threads, `ulimit -u`"),
            kind => (kind, ""),
        };
        cause.retold(kind, format!("cannot {action}: {cause}{advice}"))
    }

    /// Keeps the formatting of a message out of the function that may fail.
    #[cold]
    #[inline(never)]
    pub(crate) fn formatted(kind: ErrorKind, message: fmt::Arguments<'_>) -> Self {
        Self::new(kind, fmt::format(message))
    }
}

/// Makes an [`Error`] of a kind from a format string.
macro_rules! error {
    ($kind:ident, $($text:tt)+) => {{
        $crate::error::Error::formatted($crate::error::ErrorKind::$kind, format_args!($($text)+))
    }};
}
pub(crate) use error;

/// Makes an error with no details, without allocating.
impl From<ErrorKind> for Error {
    fn from(kind: ErrorKind) -> Self {
        Self(Repr::Bare(kind))
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Repr::Bare(kind) => kind.as_io().fmt(f),
            Repr::Full { send, depth } => write!(
                f,
                "cannot post: the {} queue is full at its depth of {depth} (poll the completion queue and try \
                 again, or create the queue deeper)",
                if *send { "send" } else { "receive" }
            ),
            Repr::Detailed(detail) => f.write_str(&detail.message),
        }
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {self}", self.kind())
    }
}

impl std::error::Error for Error {}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        match error.0 {
            Repr::Bare(kind) => kind.as_io().into(),
            _ => Self::new(error.kind().as_io(), error),
        }
    }
}

/// Lets `?` mix this crate's calls with ordinary I/O. An `Error` that was turned into an `io::Error` comes back whole.
impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        error.downcast::<Self>().unwrap_or_else(|error| {
            let kind = match (error.raw_os_error(), error.kind()) {
                (Some(libc::EIO), _) => ErrorKind::Other,
                (_, io::ErrorKind::WouldBlock) => ErrorKind::WouldBlock,
                (Some(errno), _) => ErrorKind::of_errno(errno),
                (None, io::ErrorKind::TimedOut) => ErrorKind::TimedOut,
                (None, io::ErrorKind::InvalidInput) => ErrorKind::InvalidInput,
                (None, _) => ErrorKind::Other,
            };
            Self::detailed(kind, error.raw_os_error(), error.to_string(), Vec::new())
        })
    }
}

/// An [`Error`], together with the value that the failed call had taken ownership of.
///
/// A call that consumes a buffer or a region returns it this way, so that you can use it again. `?` converts a
/// `Refused` into its `Error` and drops the value.
pub struct Refused<T> {
    /// Why the call failed.
    pub error: Error,
    /// The value that the call was given, unchanged.
    pub value: T,
}

impl<T> Refused<T> {
    /// What went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.error.kind()
    }
}

impl<T> fmt::Display for Refused<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(f)
    }
}

impl<T> fmt::Debug for Refused<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(f)
    }
}

impl<T> std::error::Error for Refused<T> {}

impl<T> From<Refused<T>> for Error {
    fn from(refused: Refused<T>) -> Self {
        refused.error
    }
}

impl<T> From<Refused<T>> for io::Error {
    fn from(refused: Refused<T>) -> Self {
        refused.error.into()
    }
}
