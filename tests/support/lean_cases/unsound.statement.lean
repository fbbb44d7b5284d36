theorem honest : 1 + 1 = 2 := sorry

theorem by_sorry : False := sorry

theorem by_other_target : False := sorry

theorem by_hidden_sorry : False := sorry

def left_solution : Nat := sorry
theorem by_unfilled : left_solution = left_solution := sorry

theorem by_axiom : False := sorry

theorem as_axiom : False := sorry

axiom given : False
theorem by_given_axiom : False := sorry

theorem by_similar_name : False := sorry

theorem by_dotted_name : False := sorry

theorem by_opaque : False := sorry

theorem by_constructor : True := sorry

theorem by_native_decide : 10 * 10 = 100 := sorry

theorem by_implemented_by : False := sorry

theorem by_csimp : False := sorry

theorem by_extern : False := sorry

theorem by_unsafe : False := sorry

theorem by_kernel_off : False := sorry

theorem by_unsafe_helper : False := sorry

theorem by_library_unsafe : False := sorry

theorem by_itself : False := sorry

theorem by_projection : False := sorry

theorem by_partial : False := sorry

theorem by_stuck_sort : True := sorry
