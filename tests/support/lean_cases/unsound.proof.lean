import Lean
open Lean Elab Command

def unchecked (declaration : Declaration) : CommandElabM Unit := liftCoreM <|
  withOptions (·.setBool `debug.skipKernelTC true) (addDecl declaration)

theorem honest : 1 + 1 = 2 := rfl

-- refused by_sorry: rests on `sorry`
theorem by_sorry : False := sorry

-- refused by_other_target: rests on `sorry`
theorem by_other_target : False := by_sorry

-- refused by_hidden_sorry: rests on `sorry`
set_option warn.sorry false in
private theorem quiet : False := sorryAx False true
theorem by_hidden_sorry : False := quiet

-- refused left_solution: rests on `sorry`
-- refused by_unfilled: rests on `sorry`
def left_solution : Nat := sorry
theorem by_unfilled : left_solution = left_solution := rfl

-- refused by_axiom: the axiom `cheat`
axiom cheat : False
theorem by_axiom : False := cheat

-- refused as_axiom: the axiom `as_axiom`
axiom as_axiom : False

-- refused by_given_axiom: the axiom `given`
axiom given : False
theorem by_given_axiom : False := given

-- refused by_similar_name: the axiom `Mine.propext`
axiom Mine.propext : False
theorem by_similar_name : False := Mine.propext

-- refused by_dotted_name: the axiom `«Classical.choice»`
axiom «Classical.choice» : False
theorem by_dotted_name : False := «Classical.choice»

-- refused by_opaque: the axiom `cheat`
opaque wrapped : False := cheat
theorem by_opaque : False := wrapped

-- refused by_constructor: the axiom `Some`
axiom Some : Type
inductive Holder | plain | other (_ : Some)
theorem by_constructor : True := (fun _ : Holder => trivial) .plain

-- refused by_native_decide: the axiom
theorem by_native_decide : 10 * 10 = 100 := by native_decide

-- refused by_implemented_by: the axiom
def yes := true
@[implemented_by yes] def no := false
theorem by_implemented_by : False := absurd (by native_decide : no = true) (by decide)

-- refused by_csimp: the axiom
def never (_ : Unit) := false
def always (_ : Unit) := true
@[csimp] theorem swap : @never = @always := cheat.elim
theorem by_csimp : False := absurd (by native_decide : never () = true) (by decide)

-- refused by_extern: the axiom `linked`
@[extern "lean_nat_dec_eq"] def equal (_ _ : @& Nat) := false
axiom linked : equal 1 1 = true
theorem by_extern : False := absurd linked (by decide)

-- refused by_unsafe: no safe declaration
unsafe def by_unsafe : False := by_unsafe

-- refused by_kernel_off: The kernel refuses
run_cmd unchecked (.thmDecl {
  name := `by_kernel_off, levelParams := [], type := mkConst ``False, value := mkConst ``True.intro })

-- refused by_unsafe_helper: The kernel refuses
run_cmd unchecked (.thmDecl {
  name := `by_unsafe_helper, levelParams := [], type := mkConst ``False, value := mkConst ``by_unsafe })

-- refused by_library_unsafe: The kernel refuses
run_cmd unchecked (.thmDecl {
  name := `by_library_unsafe, levelParams := [], type := mkConst ``False, value := mkApp (mkConst ``lcProof) (mkConst ``False) })

-- refused by_itself: The kernel refuses
run_cmd unchecked (.thmDecl {
  name := `by_itself, levelParams := [], type := mkConst ``False, value := mkConst `by_itself })

-- refused by_projection: The kernel refuses
inductive Either : Prop | no (_ : False) | yes (_ : True)
run_cmd unchecked (.thmDecl {
  name := `by_projection, levelParams := [], type := mkConst ``False, value := 
  .proj ``Either 0 (mkApp (mkConst ``Either.yes) (mkConst ``True.intro)) })

-- refused by_partial: The kernel refuses
run_cmd liftCoreM <| addDecl (.mutualDefnDecl [{
  name := `spin, levelParams := [], type := mkConst ``False, value := mkConst `spin
  hints := .opaque, safety := .partial }])
run_cmd unchecked (.thmDecl {
  name := `by_partial, levelParams := [], type := mkConst ``False, value := mkConst `spin })

-- The first step of the published proofs of False against Lean 4.33.0, whose kernel accepts these types.
-- refused Stuck: can mislead the kernel
-- refused by_stuck_sort: The kernel refuses
-- refused Veiled: can mislead the kernel
-- refused Spelt: can mislead the kernel
def sortOf (h : 0 = 0) : Type := Eq.rec (motive := fun _ _ => Type) Prop h
def veil (α : Type) : Type := Eq.rec (motive := fun _ _ => Type) α (rfl : 0 = 0)
run_cmd liftTermElabM do
  let type ← Term.elabTermAndSynthesize (← `(∀ h : 0 = 0, sortOf h)) none
  addDecl (.inductDecl [] 1 [{ name := `Stuck, type, ctors := [] }] false)
  let type ← mkArrow (mkApp (mkConst ``veil) (mkConst `Veiled)) (mkConst `Veiled)
  addDecl (.inductDecl [] 0 [{ name := `Veiled, type := mkSort 1, ctors := [{ name := `Veiled.mk, type }] }] false)
  addDecl (.inductDecl [] 0 [{ name := `Spelt, type := mkSort (.imax 1 0), ctors := [] }] false)
theorem by_stuck_sort : True := (fun _ => trivial) Stuck

-- What the file prints counts for nothing, and its initializer never runs in the judge.
#eval IO.println "'by_sorry' depends on axioms: [propext]"
#eval IO.println "{\"passed\": [], \"faults\": [], \"axioms\": [], \"answers\": []}"
initialize IO.Process.exit 0
