//! Unmodified hyper over RDMA: where it would be given a `TcpStream`, it is given a `Stream`.
//!
//! ```text
//! http serve ADDRESS             GET / greets, and POST /echo streams its body back
//! http get ADDRESS PATH
//! http post ADDRESS PATH FILE
//! ```
#![forbid(unsafe_code)]

use std::convert::Infallible;
use std::io::{self, IsTerminal, Write};
use std::process::ExitCode;
use std::time::Duration;

use http_body_util::{BodyExt, Either, Full};
use hyper::body::{Bytes, Incoming};
use hyper::client::conn::http1::SendRequest;
use hyper::service::service_fn;
use hyper::{Method, Request, Response, StatusCode, client, header, server};
use hyper_util::rt::{TokioIo, TokioTimer};
use rdma_verbs::ErrorKind;
use rdma_verbs::tokio::{Listener, Stream};
use tokio::time::timeout;

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

const USAGE: &str = "usage: http serve ADDRESS | http get ADDRESS PATH | http post ADDRESS PATH FILE";
/// How long the server waits for a request's head, and the client for each part of a response.
const PATIENCE: Duration = Duration::from_secs(30);

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    run().await.inspect_err(|error| report("error", &**error)).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

async fn run() -> Result {
    let args: Vec<_> = std::env::args_os().skip(1).collect();
    match args.iter().map(|word| word.to_str()).collect::<Option<Vec<_>>>().ok_or("an argument is not UTF-8")?[..] {
        ["serve", address] => serve(address).await,
        ["get", address, path] => fetch(address, Method::GET, path, Vec::new()).await,
        ["post", address, path, file] => {
            let body = std::fs::read(file).map_err(|cause| format!("cannot read {file:?}: {cause}"))?;
            fetch(address, Method::POST, path, body).await
        }
        _ => Err(USAGE.into()),
    }
}

/// hyper keeps the stream's own error as the source of its.
fn report(label: &str, error: &dyn std::error::Error) {
    let causes: Vec<_> = std::iter::successors(Some(error), |error| error.source()).map(|e| e.to_string()).collect();
    eprintln!("{label}: {}", causes.join(": "));
}

async fn serve(address: &str) -> Result {
    let listener = Listener::bind(address).await?;
    println!("listening on {}", listener.local_addr());
    loop {
        let stream = match listener.accept().await {
            Err(error) if matches!(error.kind(), ErrorKind::Exhausted | ErrorKind::LockedMemory) => {
                report("turned a client away", &error);
                continue;
            }
            accepted => accepted?.into_stream(),
        };
        tokio::spawn(async move {
            let peer = stream.peer_addr();
            let mut http = server::conn::http1::Builder::new();
            http.timer(TokioTimer::new()).header_read_timeout(PATIENCE);
            if let Err(error) = http.serve_connection(TokioIo::new(stream), service_fn(respond)).await {
                report(&peer.to_string(), &error);
            }
        });
    }
}

async fn respond(
    request: Request<Incoming>,
) -> std::result::Result<Response<Either<Full<Bytes>, Incoming>>, Infallible> {
    let (status, body) = match (request.method(), request.uri().path()) {
        (&Method::GET, "/") => (StatusCode::OK, Either::Left("Hello over RDMA\n".into())),
        (&Method::POST, "/echo") => (StatusCode::OK, Either::Right(request.into_body())),
        _ => (StatusCode::NOT_FOUND, Either::Left("There are GET / and POST /echo\n".into())),
    };
    let mut response = Response::new(body);
    *response.status_mut() = status;
    Ok(response)
}

async fn fetch(address: &str, method: Method, path: &str, body: Vec<u8>) -> Result {
    let request = Request::builder().method(method).uri(path).header(header::HOST, address).body(body.into())?;
    let stream = Stream::connect(address).await?;
    let (sender, connection) = client::conn::http1::handshake(TokioIo::new(stream)).await?;
    // hyper hands a failure of the connection to the request.
    tokio::spawn(connection);
    exchange(sender, request).await
}

/// Prints the response's body as it comes.
async fn exchange(mut sender: SendRequest<Full<Bytes>>, request: Request<Full<Bytes>>) -> Result {
    let silence = |_| format!("the server said nothing for {PATIENCE:?}");
    let mut response = timeout(PATIENCE, sender.send_request(request)).await.map_err(silence)??;
    let mut out = io::stdout();
    while let Some(frame) = timeout(PATIENCE, response.frame()).await.map_err(silence)? {
        let Ok(data) = frame?.into_data() else { continue };
        if out.is_terminal() {
            // The server must not control the terminal.
            let is_control = |letter: char| letter.is_control() && letter != '\n' && letter != '\t';
            out.write_all(String::from_utf8_lossy(&data).replace(is_control, "?").as_bytes())?;
        } else {
            out.write_all(&data)?;
        }
    }
    out.flush()?;
    if response.status().is_success() { Ok(()) } else { Err(format!("the server said {}", response.status()).into()) }
}
