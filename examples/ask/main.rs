//! Sends a text over a reliable connection and prints the answer: `ask.c`, as `docs/porting.md` ports it.
//!
//! ```sh
//! ask 192.0.2.1 7471 hello
//! ```

#![forbid(unsafe_code)]

use std::process::ExitCode;
use std::time::Duration;

use rdma_verbs::{CmId, Error, ErrorKind, Result};

fn main() -> ExitCode {
    let args: Vec<_> = std::env::args_os().map(|arg| arg.to_string_lossy().into_owned()).collect();
    let outcome = match &args[..] {
        [_, host, port, text] => match port.parse() {
            Ok(port) => ask(host, port, text),
            Err(_) => Err(Error::new(ErrorKind::InvalidInput, format!("{port:?} is not a port number"))),
        },
        _ => Err(Error::new(ErrorKind::InvalidInput, "usage: ask HOST PORT TEXT")),
    };
    outcome.inspect_err(|error| eprintln!("error: {error}")).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

fn ask(host: &str, port: u16, text: &str) -> Result<()> {
    let timeout = Duration::from_secs(10);
    let id = CmId::resolved((host, port), timeout)?;

    let context = id.context()?;
    let pd = context.alloc_pd()?;
    let mut cq = context.cq(2).build()?;
    let mut qp = pd.qp().send_depth(1).recv_depth(1).build(&cq, &cq)?;

    let (mut question, answer) = pd.alloc(512)?.into_buf()?.split_at(256)?;
    question.set(text.as_bytes())?;

    qp.recv(answer, 1)?;
    id.connect(&qp, &[], timeout)?;
    qp.send(question, 2)?;

    for _ in 0..2 {
        let done = cq.wait_one(timeout)?;
        done.status()?;
        if done.token() == 1 {
            done.into_bufs().for_each(|answer| println!("{}", answer.escape_ascii()));
        }
    }

    id.disconnect()
}
