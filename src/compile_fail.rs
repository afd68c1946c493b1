//! Misuse that must not compile. Each case has a twin that differs only in the misuse, and does compile.

macro_rules! cases {
    ($($name:ident: $code:literal, $wrong:literal, $right:literal;)*) => {$(
        #[doc = concat!(cases!(@block concat!("compile_fail,", $code), $wrong), cases!(@block "no_run", $right))]
        mod $name {}
    )*};
    (@block $kind:expr, $body:literal) => {
        concat!(
            "```", $kind, "\n",
            "use rdma_verbs::*;\n",
            "fn case(\n",
            "    (mut rc, mut uc, mut ud): (Qp, Qp<Unreliable>, Qp<Datagram>),\n",
            "    (mut cq, mut buf, window, remote, to): (Cq, Buf, Mw, RemoteSlice, Destination),\n",
            "    (mut shared, mut frozen, mut mr): (Shared, Frozen, Mr),\n",
            "    (plain, stamped): (Completion, Completion<Timestamp>),\n",
            ") -> Result<()> {\n", $body, "\nOk(()) }\n",
            "```\n",
        )
    };
}

cases! {
    reading_a_buffer_in_flight: "E0382",
        "rc.recv(buf, 0)?; let byte = buf[0];",
        "let byte = buf[0]; rc.recv(buf, 0)?;";
    resizing_a_buffer_in_flight: "E0382",
        "rc.send(buf, 0)?; buf.set_len(1)?;",
        "buf.set_len(1)?; rc.send(buf, 0)?;";
    keeping_a_reference_into_a_buffer_in_flight: "E0505",
        "let view = &buf[..]; rc.recv(buf, 0)?; let byte = view[0];",
        "let view = &buf[..]; let byte = view[0]; rc.recv(buf, 0)?;";
    posting_a_borrowed_buffer: "E0277",
        "rc.recv(&mut buf, 0)?;",
        "rc.recv(buf, 0)?;";
    receiving_into_unregistered_memory: "E0277",
        "rc.recv(&[0u8; 8], 0)?;",
        "rc.send(&[0u8; 8], 0)?;";
    reading_a_lent_buffer: "E0382",
        "let loan = rc.lend(window, buf, Access::REMOTE_WRITE, 0)?; let byte = buf[0];",
        "let loan = rc.lend(window, buf, Access::REMOTE_WRITE, 0)?; let byte = loan.reclaim()?.0[0];";
    a_reference_into_remotely_writable_memory: "E0308",
        "let view: &[u8] = &shared;",
        "let view: &[u8] = &frozen;";
    writing_to_a_frozen_region: "E0594",
        "frozen[0] = 1;",
        "mr[0] = 1;";
    receiving_into_a_frozen_region: "E0277",
        "let region = rc.attach(&frozen)?; rc.recv(region.span(..)?, 0)?;",
        "let region = rc.attach(&shared)?; rc.recv(region.span(..)?, 0)?;";
    a_span_of_a_detached_region: "E0505",
        "let region = rc.attach(&shared)?; let span = region.span(..)?; drop(region); rc.send(span, 0)?;",
        "let region = rc.attach(&shared)?; let span = region.span(..)?; rc.send(span, 0)?; drop(region);";
    inline_data_that_ends_before_its_batch: "E0597",
        "rc.batch(|batch| { let data = vec![0u8]; batch.push(Request::send(&data[..])) })?;",
        "let data = vec![0u8]; rc.batch(|batch| { batch.push(Request::send(&data[..])) })?;";
    swapping_the_batches_of_two_queues: "E0521",
        "let mut other = rc.pd().qp().build(&cq, &cq)?; rc.batch(|a| other.batch(|b| Ok(std::mem::swap(a, b))))?;",
        "let mut other = rc.pd().qp().build(&cq, &cq)?; rc.batch(|a| other.batch(|b| Ok(drop((&a, b)))))?;";
    a_destination_that_ends_before_its_batch: "E0597",
        "ud.batch(|batch| { let to = to; batch.push(Request::send_to(buf, &to)) })?;",
        "ud.batch(|batch| { let to = &to; batch.push(Request::send_to(buf, to)) })?;";
    inline_data_mixed_with_registered_data: "E0277",
        "rc.send((buf, &[0u8; 8]), 0)?;",
        "rc.send((buf, mr.into_buf()?), 0)?;";
    a_read_on_an_unreliable_connection: "E0277",
        "uc.read(buf, remote, 0)?;",
        "uc.write(buf, remote, 0)?;";
    a_write_on_a_datagram_queue_pair: "E0277",
        "ud.write(buf, remote, 0)?;",
        "ud.send_to(buf, &to, 0)?;";
    an_unsignalled_read: "E0599",
        "rc.post(Request::read(buf, remote).signalled(false))?;",
        "rc.post(Request::write(buf, remote).signalled(false))?;";
    polling_while_a_batch_of_completions_is_in_use: "E0499",
        "let mut first = cq.poll()?; cq.poll()?.next(); first.next();",
        "let mut first = cq.poll()?; first.next(); cq.poll()?.next();";
    a_field_that_was_not_asked_for: "E0308",
        "let at: Option<&Timestamp> = plain.fields();",
        "let at: Option<&Timestamp> = stamped.fields();";
}
