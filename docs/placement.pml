/* Reserve, grant and takeover, as protocol.md describes them. tests/protocol/test_model.py checks this with Spin.
 *
 * Agents 0 and 1 are homes, and agent 2 is the standby of agent 0. There are two runners.
 * A message stays on the network once it is sent, and may be read at any later time, any number of times, or never.
 * That covers loss, duplication and reordering. Each atomic step is one commit. */

#ifndef JOBS
#define JOBS 2
#endif
#ifndef OF_FIRST_HOME
#define OF_FIRST_HOME 1  /* The other jobs are the second home's. */
#endif
#ifndef RETRIES
#define RETRIES 0
#endif
#ifndef FAULTS
#define FAULTS 2  /* Crashes, expired slots and leases, and cancels. The takeover comes on top. */
#endif
#define ROOM 2
#define STANDBY 2
#define GRANTS (FAULTS + 1)  /* An agent's attempt numbers for one job. The standby's follow the home's. */
#define NUMBERS (2 * GRANTS)

mtype = { Waiting, Granted, Accepted, Missing, Completed, Failed, Cancelled,  /* A job at an agent. */
          Held, Declined, Admitted, Launching, Running, Succeeded, Lost };    /* An attempt at its runner. */

typedef Record { mtype state; byte number; byte attempts; byte spares };
typedef Attempt { mtype phase; bit runner; bit offered; bit granted; bit accepted; bit declined };
typedef Job { Record at[2]; Attempt attempt[NUMBERS]; byte starts };  /* at[1] is the standby's record. */

Job job[JOBS];
byte faults = FAULTS, used[2];
bool retired, counted[2];  /* Whether each runner has answered the census. */

#define SIDE(agent) (agent == STANDBY)
#define KEEPS(agent, j) (agent == STANDBY -> retired && j < OF_FIRST_HOME : agent == (j >= OF_FIRST_HOME))
#define RECORD job[j].at[SIDE(agent)]
#define CURRENT job[j].attempt[RECORD.number]
#define ATTEMPT job[j].attempt[n]
#define IS_FINAL(state) (state == Completed || state == Failed || state == Cancelled)
#define IS_CURRENT (RECORD.number == n && (RECORD.state == Granted || RECORD.state == Accepted))
#define IS_SPARE (RECORD.spares >> n & 1)
#define IS_LIVE (ATTEMPT.phase == Admitted || ATTEMPT.phase == Launching || ATTEMPT.phase == Running)
#define FAULT(guard) faults > 0 && (guard) -> faults--

inline finish(final) { assert(!IS_FINAL(RECORD.state)); RECORD.state = final; RECORD.spares = 0 }
inline next_attempt() { RECORD.state = Waiting; RECORD.number++ }
inline retry() {
  if
  :: RECORD.attempts > RETRIES -> finish(Failed)
  :: else -> if
             :: RECORD.number < GRANTS && agent == STANDBY -> RECORD.state = Waiting; RECORD.number = GRANTS
             :: else -> next_attempt()
             fi
  fi
}

/* What one agent does with all its jobs at once: one reservation, and one commit of grants. */
inline reserve(r) {
  for (j : 0 .. JOBS - 1) {
    if
    :: KEEPS(agent, j) && RECORD.state == Waiting && !CURRENT.offered && CURRENT.phase == 0 && used[r] < ROOM ->
       CURRENT.phase = Held; CURRENT.runner = r; CURRENT.offered = 1; used[r]++
    :: else
    fi
  }
}
inline grant_all() {
  for (j : 0 .. JOBS - 1) {
    if
    :: KEEPS(agent, j) && RECORD.state == Waiting && CURRENT.offered ->
       CURRENT.granted = 1; RECORD.state = Granted; RECORD.attempts++
    :: else
    fi
  }
}

/* The steps of an agent for job j and attempt n. */
proctype Home(byte agent, own, n) {
  byte j = own;
end:
  do
  :: d_step { KEEPS(agent, j) && RECORD.number == n && RECORD.state == Waiting && !ATTEMPT.offered && used[0] < ROOM ->
              reserve(0); j = own }
  :: d_step { KEEPS(agent, j) && RECORD.number == n && RECORD.state == Waiting && !ATTEMPT.offered && used[1] < ROOM ->
              reserve(1); j = own }
  :: d_step { KEEPS(agent, j) && RECORD.number == n && RECORD.state == Waiting && ATTEMPT.offered ->
              grant_all(); j = own }
  :: d_step { KEEPS(agent, j) && IS_CURRENT && RECORD.state == Granted && ATTEMPT.accepted -> RECORD.state = Accepted }
  :: d_step { KEEPS(agent, j) && IS_CURRENT && RECORD.state == Granted && ATTEMPT.declined ->
              RECORD.attempts--; next_attempt() }
  :: d_step { KEEPS(agent, j) && (IS_CURRENT || IS_SPARE) && ATTEMPT.phase == Succeeded -> finish(Completed) }
  :: d_step { KEEPS(agent, j) && IS_CURRENT && ATTEMPT.phase == Lost -> retry() }
     /* The lease expires, the user cancels. */
  :: d_step { FAULT(KEEPS(agent, j) && IS_CURRENT); RECORD.spares = RECORD.spares | 1 << n; retry() }
  :: d_step { FAULT(KEEPS(agent, j) && RECORD.number == n && !IS_FINAL(RECORD.state)); finish(Cancelled) }
     /* A power cut. An acceptance is not synced. */
  :: d_step { FAULT(KEEPS(agent, j) && IS_CURRENT && RECORD.state == Accepted); RECORD.state = Granted }
#ifdef GRANT_NOT_WRITTEN_FIRST
  :: d_step { FAULT(KEEPS(agent, j) && IS_CURRENT); RECORD.attempts--; next_attempt() }
#endif
#ifdef LATE_RESULT_COUNTS
  :: d_step { KEEPS(agent, j) && RECORD.state == Cancelled && ATTEMPT.phase == Succeeded -> finish(Completed) }
#endif
  od
}

/* The steps of a runner for one attempt. A batch of grants is any run of these steps with nothing in between. */
proctype Runner(byte j, n) {
#define IS_OF_OLD_EPOCH (counted[ATTEMPT.runner] && j < OF_FIRST_HOME && n < GRANTS)
#ifdef OLD_EPOCH_ADMITTED
#define MAY_GRANT ATTEMPT.granted
#else
#define MAY_GRANT (ATTEMPT.granted && !IS_OF_OLD_EPOCH)
#endif
#define SUCCESSOR job[j].at[1]
#define SUCCESSOR_KNOWS (IS_FINAL(SUCCESSOR.state) || SUCCESSOR.number == n || SUCCESSOR.spares >> n & 1)
end:
  do
  :: d_step { MAY_GRANT && ATTEMPT.phase == Held -> ATTEMPT.phase = Admitted; ATTEMPT.accepted = 1 }
  :: d_step { MAY_GRANT && ATTEMPT.phase == 0 -> ATTEMPT.phase = Declined; ATTEMPT.declined = 1 }
  :: d_step { ATTEMPT.phase == Admitted -> ATTEMPT.phase = Launching }
  :: d_step { ATTEMPT.phase == Launching -> ATTEMPT.phase = Running; job[j].starts++;
              /* A standby cannot count the attempts that had ended before it heard of them. */
              assert(job[j].starts <= (RETRIES > 0 && retired && j < OF_FIRST_HOME -> 2 : 1) * (RETRIES + 1));
              assert(!IS_OF_OLD_EPOCH || SUCCESSOR_KNOWS) }
  :: d_step { ATTEMPT.phase == Running -> ATTEMPT.phase = Succeeded; used[ATTEMPT.runner]-- }
     /* A slot expires, or a crash forgets it. */
  :: d_step { FAULT(ATTEMPT.phase == Held); ATTEMPT.phase = 0; used[ATTEMPT.runner]-- }
     /* So does, in the end, a slot that nobody can use. */
  :: d_step { ATTEMPT.phase == Held && (IS_FINAL(job[j].at[n >= GRANTS].state) || ATTEMPT.granted && !MAY_GRANT) ->
              ATTEMPT.phase = 0; used[ATTEMPT.runner]-- }
     /* A crash. The attempt was written down as launched, so it is never launched again. */
  :: d_step { FAULT(ATTEMPT.phase == Launching || ATTEMPT.phase == Running);
              ATTEMPT.phase = Lost; used[ATTEMPT.runner]-- }
     /* The disk is full, so the runner declines by forgetting the slot. */
  :: d_step { FAULT(MAY_GRANT && ATTEMPT.phase == Held);
              ATTEMPT.phase = 0; ATTEMPT.declined = 1; used[ATTEMPT.runner]-- }
#ifdef SLOT_ISSUED_AGAIN
  :: d_step { FAULT(ATTEMPT.offered && ATTEMPT.phase == 0); ATTEMPT.phase = Held; used[ATTEMPT.runner]++ }
#endif
#ifdef FAILED_SYNC_DECLINED
  :: d_step { FAULT(MAY_GRANT && ATTEMPT.phase == Held); ATTEMPT.phase = Admitted; ATTEMPT.declined = 1 }
#endif
#ifdef LAUNCH_NOT_WRITTEN_FIRST
  :: d_step { FAULT(ATTEMPT.phase == Running); ATTEMPT.phase = Admitted }
#endif
#ifdef SETTLED_ATTEMPT_FORGOTTEN
  :: d_step { FAULT(ATTEMPT.phase == Succeeded); ATTEMPT.phase = 0 }
#endif
  od
}

/* The runner stores the succession, and lists the old home's live attempts. The standby takes each up. */
inline census(r) {
  counted[r] = true;
#ifndef CENSUS_IGNORED
  for (j : 0 .. OF_FIRST_HOME - 1) {
    for (n : 0 .. GRANTS - 1) {
      if
      :: IS_LIVE && ATTEMPT.runner == r && RECORD.state == Missing ->
         RECORD.spares = RECORD.spares & ~(1 << n); RECORD.state = Accepted; RECORD.number = n;
         RECORD.attempts = (RECORD.attempts -> RECORD.attempts : 1)
      :: IS_LIVE && ATTEMPT.runner == r && RECORD.state != Missing && !IS_FINAL(RECORD.state) && !IS_CURRENT ->
         RECORD.spares = RECORD.spares | 1 << n
      :: else
      fi
    }
  }
#endif
}

/* The standby's copy lags by any amount. The old home may go on after it has been retired. */
proctype Standby(byte own) {
  byte j = own, agent = STANDBY, n;
end:
  do
  :: d_step { !retired && (RECORD.state != job[j].at[0].state || RECORD.number != job[j].at[0].number) ->
              RECORD.state = job[j].at[0].state; RECORD.number = job[j].at[0].number;
              RECORD.attempts = job[j].at[0].attempts; RECORD.spares = job[j].at[0].spares }
  :: d_step { !retired -> retired = true;
              for (j : 0 .. OF_FIRST_HOME - 1) {
                if
                :: RECORD.state == Granted || RECORD.state == Accepted ->
                   RECORD.spares = RECORD.spares | 1 << RECORD.number; RECORD.state = Missing
                :: RECORD.state == Waiting -> RECORD.state = Missing
                :: else
                fi
              }
              j = own }
  :: d_step { retired && !counted[0] -> census(0); j = own; n = 0 }
  :: d_step { retired && !counted[1] -> census(1); j = own; n = 0 }
     /* The search ends, whether or not every runner has answered. */
  :: d_step { retired && RECORD.state == Missing ->
              if
#ifndef UNSEEN_MEANS_UNSTARTED
              :: RETRIES == 0 -> finish(Failed)
#endif
              :: RETRIES > 0 && RECORD.attempts > RETRIES -> finish(Failed)
              :: else -> RECORD.state = Waiting; RECORD.number = GRANTS
              fi }
  od
}

init {
  byte j, n;
  atomic {
    for (j : 0 .. JOBS - 1) {
      job[j].at[0].state = Waiting;
      for (n : 0 .. NUMBERS - 1) {
        if
        :: n < GRANTS -> run Home(j >= OF_FIRST_HOME, j, n); run Runner(j, n)
        :: else
        fi;
        if
        :: j < OF_FIRST_HOME -> run Home(STANDBY, j, n); if :: n >= GRANTS -> run Runner(j, n) :: else fi
        :: else
        fi
      }
      if
      :: j < OF_FIRST_HOME -> job[j].at[1].state = Waiting; run Standby(j)
      :: else
      fi
    }
  }
  /* Faults may stop at any time. Once nothing more can happen, every job has ended at the agent that now keeps it. */
  faults = 0;
  timeout;
  for (j : 0 .. JOBS - 1) { assert(IS_FINAL(job[j].at[retired && j < OF_FIRST_HOME].state)) }
}
