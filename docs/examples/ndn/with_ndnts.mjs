// Run a job, then write a public file to stdout, with NDNts. Run `npm install` in this folder first.
//
// NDN_CLIENT_TRANSPORT says where to connect. The signatures of answers are not checked: trust that forwarder.

import { createPrivateKey, randomBytes } from "node:crypto";
import { readFileSync } from "node:fs";
import { pipeline } from "node:stream/promises";
import { setTimeout } from "node:timers/promises";

import { decode, encode } from "@msgpack/msgpack";
import { consume } from "@ndn/endpoint";
import { Certificate, CertNaming, ECDSA, generateSigningKey } from "@ndn/keychain";
import { TcpTransport, UnixTransport } from "@ndn/node-transport";
import { Component, Data, Interest, Name, SignedInterestPolicy, TT } from "@ndn/packet";
import { retrieveMetadata } from "@ndn/rdr";
import { fetch } from "@ndn/segmented-object";
import { Decoder } from "@ndn/tlv";

const TRIES = 5;

const [keys, home, file, app, ...pairs] = process.argv.slice(2);
if (!app) {
  console.error(`usage: node with_ndnts.mjs keys home file app [KEY=VALUE ...]
  keys  the folder that has user.key and user.cert
  home  the agent that keeps the job: ORG/FINGERPRINT/agent/CLUSTER
  file  a public file, as in /ndn/k8s/data/uni-a/refs/ecoli.fa`);
  process.exit(2);
}

const certs = readFileSync(`${keys}/user.cert`, "utf8").trim().split("\n").map((line) => Buffer.from(line, "base64"));
const cert = Certificate.fromData(Decoder.decode(certs[0], Data));
const pkcs8 = createPrivateKey(readFileSync(`${keys}/user.key`)).export({ type: "pkcs8", format: "der" });
const [key] = await generateSigningKey(CertNaming.toKeyName(cert.name), ECDSA, {
  importPkcs8: [pkcs8, cert.publicKeySpki],
});
// With a SignatureTime, a request needs no expires_at.
const signer = new SignedInterestPolicy(SignedInterestPolicy.Time()).makeSigner(key);

function connect(transport) {
  const { protocol, pathname, hostname, port } = new URL(transport);
  return protocol === "unix:"
    ? UnixTransport.createFace({}, decodeURIComponent(pathname))
    : TcpTransport.createFace({}, hostname, Number(port || 6363));
}

async function request(name, fields) {
  for (let tries = 0; tries < TRIES; tries++) {
    const interest = new Interest(name, Interest.MustBeFresh, encode({ ...fields, id: randomBytes(16), certs }));
    await signer.sign(interest);
    // A retransmission has the same id, so a submission whose answer was lost is the same job.
    const answer = decode((await consume(interest, { retx: TRIES })).content);
    if (!answer.error) return answer;
    if (answer.code !== "again") throw new Error(answer.error);
    await setTimeout(1000);
  }
  throw new Error(`gave up on ${name}`);
}

async function run() {
  const params = {};
  for (const pair of pairs) {
    const [param, ...value] = pair.split("=");
    (params[param] ??= []).push(value.join("="));
  }
  // In a URI, "app=" would be read as a component's type.
  const name = new Name("/ndn/k8s/compute").append(new Component(TT.GenericNameComponent, `app=${app}`));
  let job = await request(name, { home, params });
  while (["Pending", "Running"].includes(job.state)) {
    // The agent holds its answer while these two stay the same, so the loop needs no pause.
    job = await request(`/ndn/k8s/status/${job.id}`, { state: job.state, reason: job.reason });
  }
  console.error(job.id, job.state, job.reason);
  if (job.state !== "Completed") throw new Error("the job did not complete");
}

const face = await connect(process.env.NDN_CLIENT_TRANSPORT ?? "unix:///run/nfd/nfd.sock");
try {
  await run();
  const metadata = await retrieveMetadata(file, { retx: TRIES });
  await pipeline(fetch(metadata.name).chunks(), process.stdout);
} finally {
  face.close();
}
