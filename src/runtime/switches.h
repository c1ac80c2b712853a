// What turns polytrace off for a process or a thread.
#pragma once

namespace polytrace::runtime {

// Whether POLYTRACE_DISABLE is set to something that means yes.
bool is_disabled();

// From now on every wrapped model in this process runs its plain code.
void step_aside();
// Whether a call made now must run the plain code: after step_aside, or inside another watch.
bool stands_aside();

}  // namespace polytrace::runtime
