//! librdmacm's benchmark of rsockets.

use std::net::TcpListener;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use crate::{Contender, Job, Result, Site, TIMEOUT, Wait};

pub fn stream(site: Site, wait: Wait, job: Job) -> Contender {
    // On siw rstream now and then fails to connect, which should not cost the whole comparison.
    Box::new(move || run(site, wait, job).or_else(|_| run(site, wait, job)))
}

fn run(site: Site, wait: Wait, Job { size, count, steps, buffer }: Job) -> Result<f64> {
    // iWARP shares its ports with TCP.
    let port = TcpListener::bind(site.any_port())?.local_addr()?.port();
    let style = if wait == Wait::Poll { "n" } else { "b" };
    let command = |end: usize, role: &str| {
        let (limit, ip) = (TIMEOUT.as_secs() * site.scale as u64, site.ip);
        let (first, last) = site.cpus(end).into_inner();
        let words = format!("{limit} taskset -c {first}-{last} rstream {role} {ip} -p {port} -T {style}");
        let mut command = Command::new("timeout");
        command.args(words.split(' ')).args(format!("-S {size} -C {count} -I {steps} -B {buffer}").split(' '));
        command
    };
    let mut server = command(1, "-b").stdout(Stdio::null()).spawn()?;
    let transfer = run_client(command(0, "-s"));
    server.wait()?;
    Ok(transfer? * 2.0 * count as f64)
}

/// The seconds for one transfer in one direction. The server does not say when it listens, so this tries again.
fn run_client(mut client: Command) -> Result<f64> {
    let start = Instant::now();
    loop {
        std::thread::sleep(Duration::from_millis(50));
        let output = client.output()?;
        let micros = String::from_utf8_lossy(&output.stdout).split_whitespace().last().map(str::parse::<f64>);
        match micros {
            Some(Ok(micros)) => return Ok(micros / 1e6),
            _ if start.elapsed() < TIMEOUT => {}
            _ => return Err(format!("rstream failed ({}): {}", output.status, output.stderr.escape_ascii()).into()),
        }
    }
}
