//! Copies a file to a server's directory: `file_transfer serve ADDRESS DIRECTORY`, `file_transfer send ADDRESS FILE`.
//!
//! The sender offers a size, in 8 big-endian bytes, and a name. It then sends the contents and shuts down. The server
//! answers the offer and the end, each with an empty message or with its reason to refuse.
//!
//! A file gets its name only once all of it is on the disk, and never replaces another. Until then it is a hidden
//! `.*.partial`, which stays behind only if the server itself is killed. Anyone who can connect may add files.
#![forbid(unsafe_code)]

use std::fs::{File, Permissions};
use std::io::{Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::ExitCode;
use std::time::Duration;
use std::{env, thread};

use indicatif::{ProgressBar, ProgressStyle};
use rdma_verbs::{Connection, ConnectionOptions, ErrorKind, Listener};

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

const USAGE: &str = "usage: file_transfer serve ADDRESS DIRECTORY | file_transfer send ADDRESS FILE";
/// The longest message.
const CHUNK: usize = 256 << 10;
const MAX_NAME: usize = 255;
/// How long a live peer may keep this side waiting. The last answer comes only after the disk has caught up.
const PATIENCE: Duration = Duration::from_secs(120);

fn main() -> ExitCode {
    let args: Vec<_> = env::args_os().skip(1).collect();
    let options = ConnectionOptions::new().max_message(CHUNK).window(4 * CHUNK);
    let outcome = match &args[..] {
        [verb, address, path] if verb == "serve" => serve(&address.to_string_lossy(), path.as_ref(), &options),
        [verb, address, path] if verb == "send" => send(&address.to_string_lossy(), path.as_ref(), &options),
        _ => Err(USAGE.into()),
    };
    outcome.inspect_err(|error| eprintln!("error: {error}")).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

fn serve(address: &str, directory: &Path, options: &ConnectionOptions) -> Result {
    if !directory.is_dir() {
        return Err(format!("{directory:?} is not a directory").into());
    }
    let listener = Listener::bind_with(address, options)?;
    println!("listening on {}", listener.local_addr());
    loop {
        match listener.accept() {
            Ok(sender) => {
                let directory = directory.to_owned();
                if let Err(error) = thread::Builder::new().spawn(move || attend(&sender, &directory)) {
                    eprintln!("turned a sender away: {error}");
                }
            }
            Err(error) if matches!(error.kind(), ErrorKind::Exhausted | ErrorKind::LockedMemory) => {
                eprintln!("turned a sender away: {error}");
            }
            Err(error) => return Err(error.into()),
        }
    }
}

fn attend(sender: &Connection, directory: &Path) {
    sender.set_recv_timeout(PATIENCE);
    sender.set_send_timeout(PATIENCE);
    let refusal = receive(sender, directory).err().map(|error| error.to_string());
    if let Some(reason) = &refusal {
        eprintln!("kept nothing from {}: {reason}", sender.peer_addr());
    }
    // If the sender has gone, there is nobody to tell.
    let _ = sender.send(refusal.unwrap_or_default().as_bytes());
}

fn receive(sender: &Connection, directory: &Path) -> Result {
    let offer = sender.recv()?.ok_or("the sender offered nothing")?;
    let (size, name) = offer.split_first_chunk().ok_or("the offer is too short to hold a size")?;
    let (size, name) = (u64::from_be_bytes(*size), plain_name(name)?);
    let path = directory.join(name);
    if path.symlink_metadata().is_ok() {
        return Err(format!("{name:?} exists already").into());
    }
    let disk = rustix::fs::statvfs(directory)?;
    if size > disk.f_bavail.saturating_mul(disk.f_frsize) {
        return Err(format!("the disk has no room for {size} bytes").into());
    }

    // Any early return deletes it.
    let mut partial = tempfile::Builder::new()
        .prefix(".")
        .suffix(".partial")
        .permissions(Permissions::from_mode(0o666))
        .tempfile_in(directory)?;
    sender.send(&[])?;
    let mut left = size;
    while let Some(chunk) = sender.recv()? {
        left =
            left.checked_sub(chunk.len() as u64).ok_or_else(|| format!("more came than the {size} bytes offered"))?;
        partial.write_all(&chunk)?;
    }
    if left > 0 {
        return Err(format!("only {} of {size} bytes came", size - left).into());
    }
    partial.as_file().sync_all()?;
    // Another sender may have taken the name meanwhile.
    partial.persist_noclobber(&path).map_err(|failed| format!("cannot create {name:?}: {}", failed.error))?;
    File::open(directory)?.sync_all()?;
    println!("received {name:?}, {size} bytes, from {}", sender.peer_addr());
    Ok(())
}

/// A name that stays in the directory, and can be neither a partial file's nor a dot file's such as `.profile`.
fn plain_name(name: &[u8]) -> Result<&str> {
    if !(1..=MAX_NAME).contains(&name.len()) {
        return Err(format!("a name has 1 to {MAX_NAME} bytes, not {}", name.len()).into());
    }
    let name = str::from_utf8(name).map_err(|_| "a name must be UTF-8")?;
    if name.starts_with('.') || name.contains(|letter: char| letter == '/' || letter.is_control()) {
        return Err(format!("a name cannot start with a dot or hold a slash or a control, as {name:?} does").into());
    }
    Ok(name)
}

fn send(address: &str, path: &Path, options: &ConnectionOptions) -> Result {
    let unreadable = |cause| format!("cannot read {path:?}: {cause}");
    // Before it is opened, which for a pipe would wait.
    let metadata = path.metadata().map_err(unreadable)?;
    let name = path.file_name().filter(|_| metadata.is_file()).ok_or_else(|| format!("{path:?} is not a file"))?;
    let (mut file, size) = (File::open(path).map_err(unreadable)?, metadata.len());

    let server = Connection::connect_with(address, options)?;
    server.set_recv_timeout(PATIENCE);
    server.set_send_timeout(PATIENCE);
    server.send(&[&size.to_be_bytes(), name.as_encoded_bytes()].concat())?;
    answer(&server)?;

    // It is drawn only on a terminal.
    let style = ProgressStyle::with_template("{wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta}")?;
    let bar = ProgressBar::new(size).with_style(style);
    let mut chunk = vec![0; CHUNK];
    while let len @ 1.. = file.read(&mut chunk).map_err(unreadable)? {
        if let Err(error) = server.send(&chunk[..len]) {
            // A server that gives up says why before it closes.
            return Err(server.try_recv().ok().flatten().map_or(error.into(), |reason| refused(&reason)));
        }
        bar.inc(len as u64);
    }
    // Whatever made this fail, the answer tells more.
    let _ = server.shutdown();
    answer(&server)?;
    bar.finish();
    println!("sent {name:?}, {size} bytes");
    Ok(())
}

fn answer(server: &Connection) -> Result {
    let reason = server.recv()?.ok_or("the server closed without an answer")?;
    if reason.is_empty() { Ok(()) } else { Err(refused(&reason)) }
}

fn refused(reason: &[u8]) -> Box<dyn std::error::Error> {
    format!("the server refused: {}", String::from_utf8_lossy(reason).replace(char::is_control, "?")).into()
}
